"""`@guarded`. A call's action lasts as long as its work, which may run after the call returns."""

import contextlib
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import Any, TypeVar, cast, overload

from killcord._context import current, current_grant
from killcord._errors import Held
from killcord._native import Action, Grant

F = TypeVar("F", bound=Callable[..., Any])
NewAction = Callable[[], Action]


@overload
def guarded(scope: F, /) -> F: ...
@overload
def guarded(scope: str | None = None, /, *, wait: float | None = None) -> Callable[[F], F]: ...
def guarded(scope: F | str | None = None, /, *, wait: float | None = None) -> F | Callable[[F], F]:
    """Makes each call an action under the current grant, with `scope` added if it is given.

    A generator's action lasts from its first item to its end, and an awaitable's until it is done.
    """
    if callable(scope):
        return guarded()(scope)

    def decorate(function: F) -> F:
        label = getattr(function, "__name__", None)
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        inner = inspect.unwrap(function), type(function).__call__
        looks_async = any(map(inspect.iscoroutinefunction, inner))

        layer = _layer_of(function)

        def own_grant() -> Grant:
            return current() if scope is None else current().derive(scope)

        def call(*args: Any, **kwargs: Any) -> Any:
            # A generator that is made under no grant takes that of its first reader.
            grant = None if yields and current_grant() is None else own_grant()

            def action() -> Action:
                return (grant or own_grant()).action(label, wait=wait)._of_layer(layer)

            if yields:
                return _guard_result(function(*args, **kwargs), action)
            if looks_async and grant and _would_hold_a_loop(grant):
                return _call_later(functools.partial(function, *args, **kwargs), action)
            with action() as calling:
                result = function(*args, **kwargs)
                if _is_future(result):
                    return _guard_future(result, calling)
            return _guard_result(result, lambda: action()._paid())

        async def acall(*args: Any, **kwargs: Any) -> Any:
            grant = own_grant()
            async with grant.action(label, wait=wait)._of_layer(layer):
                result = await function(*args, **kwargs)
            if inspect.isawaitable(result):
                return result
            return _guard_result(
                result, lambda: grant.action(label, wait=wait)._of_layer(layer)._paid()
            )

        return cast(
            F, functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)
        )

    return decorate


def _layer_of(function: Callable[..., Any]) -> int:
    """The same for each function that one `def` makes, and different for each decorator on it."""
    inner, depth = inspect.unwrap(function), 0
    while function is not inner:
        function, depth = cast(Any, function).__wrapped__, depth + 1
    return hash((id(getattr(inner, "__code__", inner)), depth))


def _would_hold_a_loop(grant: Grant) -> bool:
    try:
        grant.check()
        may_wait = grant._may_be_counted()
    except Held:
        may_wait = True
    return (
        may_wait and "asyncio" in sys.modules and bool(sys.modules["asyncio"]._get_running_loop())
    )


def _is_future(result: object) -> bool:
    return "asyncio" in sys.modules and bool(sys.modules["asyncio"].isfuture(result))


def _guard_result(result: Any, action: NewAction) -> Any:
    if inspect.iscoroutine(result):
        return _awaited(result, action)
    if inspect.isawaitable(result):
        return _Awaitable(result, action)
    if inspect.isgenerator(result):
        return _items(result, action)
    if inspect.isasyncgen(result):
        return _async_items(result, action)
    # What `contextmanager` and its twin return has yet to run any of the function's code.
    if isinstance(result, contextlib._GeneratorContextManager):
        return _entered(result, action)
    if isinstance(result, contextlib._AsyncGeneratorContextManager):
        return _async_entered(result, action)
    return result


@contextlib.contextmanager
def _entered(manager: Any, action: NewAction) -> Iterator[Any]:
    with action(), manager as value:
        yield value


@contextlib.asynccontextmanager
async def _async_entered(manager: Any, action: NewAction) -> AsyncIterator[Any]:
    async with action(), manager as value:
        yield value


async def _call_later(call: Callable[[], Any], action: NewAction) -> Any:
    async with action():
        result = call()
        return await result if inspect.isawaitable(result) else result


async def _awaited(awaitable: Awaitable[Any], action: NewAction) -> Any:
    try:
        async with action():
            return await awaitable
    finally:
        # One that was refused would warn that it was never awaited.
        if inspect.iscoroutine(awaitable):
            awaitable.close()


def _guard_future(future: Any, calling: Action) -> Any:
    """Its work has begun, so the call's own action goes on until it is done."""
    from killcord._aio import Cancelling

    async def awaited() -> Any:
        with Cancelling(calling.grant):
            return await future

    calling.detach()
    guarding = sys.modules["asyncio"].Task(awaited(), loop=future.get_loop())
    # A task that is cancelled before its first step runs none of its code.
    guarding.add_done_callback(lambda _: future.cancel())
    future.add_done_callback(lambda _: calling.end())
    return guarding


class _Awaitable:
    """Stands for one that is more than a coroutine, such as a client's pager."""

    def __init__(self, inner: Any, action: NewAction) -> None:
        self._inner, self._action = inner, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return _awaited(self._inner, self._action).__await__()

    def __aiter__(self) -> AsyncIterator[Any]:
        async def items() -> AsyncGenerator[Any, None]:
            async for item in self._inner:
                yield item

        return _async_items(items(), self._action)

    async def __aenter__(self) -> Any:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._action())
            entered = await stack.enter_async_context(self._inner)
            self._stack = stack.pop_all()
        return entered

    async def __aexit__(self, *exception: Any) -> Any:
        return await self._stack.__aexit__(*exception)


def _items(inner: Generator[Any, Any, Any], action: NewAction) -> Generator[Any, Any, Any]:
    with action() as running, contextlib.closing(inner):
        step: Callable[[Any], Any] = inner.send
        given: Any = None
        while True:
            try:
                item = step(given)
            except StopIteration as end:
                return end.value
            try:
                step, given = inner.send, (yield item)
            except GeneratorExit:
                raise
            except BaseException as error:
                step, given = inner.throw, error
            if stop := running.grant._ended():
                raise stop


async def _async_items(
    inner: AsyncGenerator[Any, Any], action: NewAction
) -> AsyncGenerator[Any, Any]:
    from killcord._aio import unwinding

    running = action()

    # A stop between items ends this one, and its reader can meanwhile wait in the outer one.
    async def steps() -> AsyncGenerator[Any, Any]:
        async with running, contextlib.aclosing(inner):
            asked = yield None
            while True:
                if stop := running.grant._ended():
                    raise stop
                try:
                    item = await asked[0](asked[1])
                except StopAsyncIteration:
                    return
                asked = yield item

    async with contextlib.aclosing(steps()) as guarding:
        await anext(guarding)
        asked: tuple[Any, Any] = inner.asend, None
        while True:
            if task := unwinding(running):
                await sys.modules["asyncio"].wait([task])
            try:
                item = await guarding.asend(asked)
            except StopAsyncIteration:
                return
            try:
                asked = inner.asend, (yield item)
            except GeneratorExit:
                if task := unwinding(running):
                    await sys.modules["asyncio"].wait([task])
                raise
            except BaseException as error:
                asked = inner.athrow, error
