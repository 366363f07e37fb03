"""For LangChain and LangGraph: `create_agent(..., middleware=[KillcordMiddleware(guard), ...])`."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from typing_extensions import NotRequired

from killcord import Action, Grant, Guard, Invalid, _native
from killcord._context import CURRENT, tool_action

__all__ = ["KillcordMiddleware"]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_KEY = "killcord_ticket"


class _State(AgentState[Any]):
    killcord_ticket: NotRequired[str | None]


class _Inner(BaseCallbackHandler):
    """Gates the calls made inside one action: retries, fallbacks, and sub-agents' own."""

    raise_error = True

    def __init__(self, grant: Grant, wait: float | None) -> None:
        self._grant, self._wait = grant, wait
        self._lock = threading.Lock()
        self._tools: dict[UUID, Action] | None = {}

    def on_llm_start(self, *_args: Any, **_kwargs: Any) -> None:
        with self._grant.action(wait=self._wait):
            pass

    on_chat_model_start = on_llm_start

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **_kwargs: Any
    ) -> None:
        with tool_action(self._grant, serialized["name"], self._wait) as action, self._lock:
            if self._tools is not None:
                action.detach()
                self._tools[run_id] = action

    def on_tool_end(self, *_args: Any, run_id: UUID, **_kwargs: Any) -> None:
        with self._lock:
            if self._tools and run_id in self._tools:
                self._tools.pop(run_id).end()

    on_tool_error = on_tool_end

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        token = _INNER.set(self)
        try:
            yield
        finally:
            _INNER.reset(token)
            with self._lock:
                unfinished, self._tools = self._tools or {}, None
            for action in unfinished.values():
                action.end()


_INNER: ContextVar[_Inner | None] = ContextVar("killcord.langchain", default=None)
register_configure_hook(_INNER, inheritable=True)


class KillcordMiddleware(AgentMiddleware[_State, Any, Any]):
    """Makes each model call an action, and each tool call one under `tools/NAME`. Place it first.

    A run takes the current grant, or a new one. Its state keeps that as `killcord_ticket` until
    it finishes. A pause or a lapse makes it wait, for at most `wait` seconds at a time.
    """

    state_schema = _State

    def __init__(self, guard: Guard, *, wait: float | None = None) -> None:
        self._guard, self._wait = guard, wait

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        # A ticket left in the thread is an unfinished run's, and a stop on that must hold.
        return {_KEY: state.get("killcord_ticket") or (CURRENT.get() or self._guard.grant()).ticket}

    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        # A stop that came during the last step ends the run too, and keeps its ticket.
        if state.get("killcord_ticket") and (
            stop := self._guard._ticket_refusal(self._ticket(state))
        ):
            raise stop
        return {_KEY: None}

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], T]) -> T:
        return self._call(request.state, None, lambda: handler(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[T]]
    ) -> T:
        return await self._acall(request.state, None, lambda: handler(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], T]) -> T:
        return self._call(request.state, request.tool_call["name"], lambda: handler(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[T]]
    ) -> T:
        return await self._acall(request.state, request.tool_call["name"], lambda: handler(request))

    def node(self, function: F) -> F:
        """Makes a node of your own graph an action, under the `killcord_ticket` in its state."""

        def call(state: Any, *args: Any, **kwargs: Any) -> Any:
            return self._call(state, None, lambda: function(state, *args, **kwargs))

        async def acall(state: Any, *args: Any, **kwargs: Any) -> Any:
            return await self._acall(state, None, lambda: function(state, *args, **kwargs))

        return cast(
            F, functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)
        )

    def _ticket(self, state: Any) -> str:
        kept = state.get(_KEY) if isinstance(state, Mapping) else getattr(state, _KEY, None)
        if current := CURRENT.get():
            return _native.join_tickets(kept, current.ticket) if kept else current.ticket
        if not kept:
            raise Invalid(
                f"the state has no `{_KEY}`; declare it, and give `grant.ticket` in the input"
            )
        return str(kept)

    def _action(self, grant: Grant, tool: str | None) -> Action:
        return (
            tool_action(grant, tool, self._wait) if tool else grant.action("step", wait=self._wait)
        )

    def _call(self, state: Any, tool: str | None, call: Callable[[], T]) -> T:
        action = self._action(self._guard.redeem(self._ticket(state), wait=self._wait), tool)
        with action, _Inner(action.grant, self._wait).installed():
            return call()

    async def _acall(self, state: Any, tool: str | None, call: Callable[[], Awaitable[T]]) -> T:
        action = self._action(await self._guard.aredeem(self._ticket(state), wait=self._wait), tool)
        async with action:
            with _Inner(action.grant, self._wait).installed():
                return await call()
