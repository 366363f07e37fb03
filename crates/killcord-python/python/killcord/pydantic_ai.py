"""For Pydantic AI: `killcord.pydantic_ai.install(guard)`."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

from killcord import Grant, Guard, _aio
from killcord._context import current_grant, tool_action, unavailable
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
    # A stream is read in the caller's own task, which nothing else would interrupt.
    with grant, _aio.Cancelling(grant):
        async with original(*args, **options) as run:
            yield run
    # What a stop has interrupted may look whole.
    if stop := grant._ended():
        raise stop


@dataclass
class _Run(AbstractCapability[Any]):
    grant: Grant
    options: _Options

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, handler: Any
    ) -> Any:
        async with self.grant.action("model", wait=self.options.wait):
            return await handler(request_context)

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
