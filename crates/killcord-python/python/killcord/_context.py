"""The current grant, which tasks, tools and sub-agents inherit."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

from killcord._errors import Error, Invalid
from killcord._native import Action, Grant, segment

F = TypeVar("F", bound=Callable[..., Any])

CURRENT: ContextVar[Grant | None] = ContextVar("killcord.grant", default=None)
_OUTER: ContextVar[tuple[Grant | None, ...]] = ContextVar("killcord.outer", default=())


def push(grant: Grant) -> None:
    _OUTER.set((*_OUTER.get(), CURRENT.get()))
    CURRENT.set(grant)


def pop() -> None:
    *rest, outer = _OUTER.get() or (CURRENT.get(),)
    _OUTER.set(tuple(rest))
    CURRENT.set(outer)


def current() -> Grant:
    """The grant of the innermost action or `with grant:` block."""
    grant = CURRENT.get()
    if grant is None:
        raise Error(
            "there is no current grant; run this inside `with guard.grant():`, "
            "and give a new thread `contextvars.copy_context().run`"
        )
    return grant


def tool_action(grant: Grant, name: str, wait: float | None) -> Action:
    return grant.derive(f"tools/{segment(name)}").action(name, wait=wait)


@overload
def guarded(scope: F, /) -> F: ...
@overload
def guarded(scope: str | None = None, /, *, wait: float | None = None) -> Callable[[F], F]: ...
def guarded(scope: F | str | None = None, /, *, wait: float | None = None) -> F | Callable[[F], F]:
    """Makes each call an action under the current grant, with `scope` added if it is given."""
    if callable(scope):
        return guarded()(scope)

    def decorate(function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid("a generator runs after its call has returned; put an action inside it")
        label = getattr(function, "__name__", None)

        def action() -> Action:
            return (current() if scope is None else current().derive(scope)).action(
                label, wait=wait
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with action():
                return function(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            async with action():
                return await function(*args, **kwargs)

        return cast(
            F, functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)
        )

    return decorate
