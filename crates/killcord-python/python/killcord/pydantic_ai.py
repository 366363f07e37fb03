"""For Pydantic AI: `killcord.pydantic_ai.install(guard)`."""

import contextlib
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from pydantic_ai import Agent, RunContext, _utils
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from killcord import Grant, Guard, _aio
from killcord._context import (
    current_grant,
    enclosing_action,
    generator_opening,
    tool_action,
    unavailable,
)
from killcord._wrapping import Original, wrap

__all__ = ["install"]


def install(guard: Guard, *, wait: float | None = None, tell_model: bool = False) -> None:
    """Guards every run in this process, and so those of sub-agents too.

    A run takes the current grant, or a new one. Each model call is an action, and each tool call
    one under `tools/NAME`. A pause or a lapse makes a run wait, for at most `wait` seconds a time.
    With `tell_model`, a stop on a tool tells the model so, and the run goes on.
    """
    global _installed
    wrap(Agent, "iter", _iter)
    wrap(StreamedResponse, "__aiter__", _events)
    wrap(_utils, "run_sync", _run_in_thread)
    _installed = _Options(guard, wait, tell_model)


@dataclass(frozen=True)
class _Options:
    guard: Guard
    wait: float | None
    tell_model: bool


_installed: _Options | None = None


@contextlib.asynccontextmanager
async def _iter(original: Original, *args: Any, **options: Any) -> AsyncIterator[Any]:
    """Every way to run an agent comes down to `iter`."""
    if _installed is None:
        async with original(*args, **options) as run:
            yield run
        return
    grant = current_grant() or _installed.guard.grant()
    options["capabilities"] = [_Run(grant, _installed), *(options.get("capabilities") or ())]
    # Between a generator's items its task runs the reader's code, which is not ours to cancel.
    generator, _ = generator_opening(sys._getframe())
    with grant, contextlib.nullcontext() if generator else _aio.Cancelling(grant):
        async with original(*args, **options) as run:
            yield run
    # What a stop has interrupted may look whole.
    if stop := grant._ended():
        raise stop


async def _run_in_thread(original: Original, *args: Any, **options: Any) -> Any:
    """Each plain `def` callback, such as one for instructions, passes through this."""
    if _installed is None or (grant := current_grant()) is None or enclosing_action():
        return await original(*args, **options)
    async with grant.action("a callback", wait=_installed.wait)._paid():
        return await original(*args, **options)


def _events(original: Original, response: StreamedResponse) -> Any:
    grant = vars(response).get("_killcord_grant")
    return _Events(original(response), grant) if grant else original(response)


@dataclass
class _Events:
    """A stream is read outside its action's task, and once that has closed it, it looks whole."""

    inner: AsyncIterator[Any]
    grant: Grant

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> Any:
        try:
            with _aio.Cancelling(self.grant):
                return await anext(self.inner)
        finally:
            if stop := self.grant._ended():
                raise stop


class _Model(WrapperModel):
    def __init__(self, wrapped: Model, grant: Grant) -> None:
        super().__init__(wrapped)
        self._grant = grant

    @contextlib.asynccontextmanager
    async def request_stream(self, *args: Any, **options: Any) -> AsyncIterator[StreamedResponse]:
        async with self.wrapped.request_stream(*args, **options) as response:
            vars(response)["_killcord_grant"] = self._grant
            yield response


@dataclass
class _Run(AbstractCapability[Any]):
    grant: Grant
    options: _Options

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _Model(model, self.grant)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        """An output function or a validator may have effects, as a tool does."""
        async with self.grant.action("output", wait=self.options.wait)._paid():
            return await handler(output)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, handler: Any
    ) -> Any:
        async with self.grant.action("model", wait=self.options.wait):
            return await handler(request_context)

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        async with self.grant.action("a tool's validator", wait=self.options.wait)._paid():
            return await handler(args)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        try:
            async with tool_action(self.grant, call.tool_name, self.options.wait):
                return await handler(args)
        except BaseException as error:
            if not (self.options.tell_model and (text := unavailable(call.tool_name, error))):
                raise
            return text
