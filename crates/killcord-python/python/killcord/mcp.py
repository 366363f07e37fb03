"""For MCP servers: `MCPServer(..., middleware=[KillcordMiddleware(guard)])`."""

import contextlib
from typing import Any

import anyio
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.types import CallToolResult, TextContent

from killcord import Guard, Invalid, Stopped, _aio
from killcord._context import tool_action, unavailable
from killcord._errors import refusal_in

__all__ = ["HELD", "STOPPED", "KillcordMiddleware"]

# JSON-RPC error codes, outside the range that it reserves. The gateway uses the same.
STOPPED = 4030
HELD = 5030
_INVALID_PARAMS = -32602


class KillcordMiddleware:
    """Makes each tool call an action under `tools/NAME`, with a grant of its own.

    A pause or a lapse makes the call wait, for at most `wait` seconds. With `tell_model`, a stop on
    a tool gives a result that says so, in place of an error.
    """

    def __init__(
        self, guard: Guard, *, wait: float | None = None, tell_model: bool = False
    ) -> None:
        self._guard, self._wait, self._tell_model = guard, wait, tell_model

    async def __call__(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        if ctx.method != "tools/call":
            return await call_next(ctx)
        try:
            return await self._call_tool(ctx, call_next)
        except BaseException as error:
            # Let through, it would end the server.
            if (refusal := refusal_in(error)) is None:
                raise
            if self._tell_model and (
                text := unavailable(str((ctx.params or {}).get("name")), refusal)
            ):
                return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)
            code = STOPPED if isinstance(refusal, Stopped) else HELD
            raise MCPError(code, f"killcord: {refusal}", {"epoch": refusal.epoch}) from None

    async def _call_tool(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        try:
            action = tool_action(
                self._guard.grant(), str((ctx.params or {}).get("name")), self._wait
            )
        except Invalid as error:
            raise MCPError(_INVALID_PARAMS, f"killcord: {error}") from None
        await _aio.begin(action._at_server())
        # Unlike a task's cancellation, a scope's waits for the thread that runs a blocking tool.
        scope, result = anyio.CancelScope(), None
        with contextlib.ExitStack() as stack:
            stack.push(action)
            action._enter()
            with _aio.Cancelling(action.grant, scope.cancel), scope:
                result = await call_next(ctx)
        return result
