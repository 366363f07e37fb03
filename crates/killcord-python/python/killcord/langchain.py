"""For LangChain and LangGraph: `create_agent(..., middleware=[KillcordMiddleware(guard), ...])`."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Annotated, Any, TypeVar, cast
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ToolCallRequest
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.graph import StateGraph
from typing_extensions import NotRequired

from killcord import Action, Error, Grant, Guard, Held, Invalid, _native
from killcord._context import WITHIN, current_grant, tool_action, unavailable
from killcord._unfinished_runs import answer_open_calls, has_new_message, last_id
from killcord._wrapping import Original, wrap

__all__ = ["KillcordMiddleware"]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any] | Runnable[Any, Any])

_KEY = "killcord_ticket"
_RUN = "killcord_run"
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")


class _State(AgentState[Any]):
    killcord_ticket: NotRequired[str | None]
    # While a run is unfinished: its ticket, if it took that itself, and its first message.
    killcord_run: NotRequired[Annotated[dict[str, str | None] | None, PrivateStateAttr]]


class _Inner(BaseCallbackHandler):
    """Gates the calls made inside one action: retries, fallbacks, and sub-agents' own."""

    raise_error = True

    def __init__(self, step: Action, wait: float | None) -> None:
        self._step, self._grant, self._wait = step, step.grant, wait
        self._lock = threading.Lock()
        self._tools: dict[UUID | None, Action] | None = {}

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

    def _running_call(self, around: Action) -> Action:
        """Calls of one tool may run side by side, so only the run's id tells whose code this is."""
        callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
        if around is self._step and isinstance(callbacks, BaseCallbackManager):
            return (self._tools or {}).get(callbacks.parent_run_id, around)
        return around

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        token, within = _INNER.set(self), WITHIN.set(self._running_call)
        try:
            yield
        finally:
            _INNER.reset(token)
            WITHIN.reset(within)
            with self._lock:
                unfinished, self._tools = self._tools or {}, None
            for action in unfinished.values():
                # A tool that was given up on may be running still, on a thread of the step's.
                if work := self._step._work:
                    work.companions.append(action)
                else:
                    action.end()


_INNER: ContextVar[_Inner | None] = ContextVar("killcord.langchain", default=None)
register_configure_hook(_INNER, inheritable=True)


class KillcordMiddleware(AgentMiddleware[_State, Any, Any]):
    """Makes each model call an action, and each tool call one under `tools/NAME`. Place it first.

    A run takes the current grant, or a new one. Its state keeps that as `killcord_ticket` until
    it finishes. A pause or a lapse makes it wait, for at most `wait` seconds at a time. With
    `tell_model`, a stop on a tool tells the model so, and the run goes on.
    """

    state_schema = _State

    def __init__(
        self, guard: Guard, *, wait: float | None = None, tell_model: bool = False
    ) -> None:
        self._guard, self._wait, self._tell_model = guard, wait, tell_model
        wrap(StateGraph, "compile", _compile)

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        kept, unfinished = self._kept_ticket(state), state.get("killcord_run")
        ticket = kept or self._new_ticket()
        is_own = not kept or (unfinished is not None and unfinished["taken"] == kept)
        run = {"taken": ticket if is_own else None, "began_with": last_id(state["messages"])}
        mended = answer_open_calls(state["messages"]) if unfinished else []
        return {_KEY: ticket, _RUN: run} | ({"messages": mended} if mended else {})

    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        # A stop that came during the last step ends the run too, and keeps its ticket.
        if state.get("killcord_ticket") and (
            stop := self._guard._ticket_refusal(self._ticket(state))
        ):
            raise stop
        return {_KEY: None, _RUN: None}

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], T]) -> T:
        return self._call(request.state, None, lambda: handler(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[T]]
    ) -> T:
        return await self._acall(request.state, None, lambda: handler(request))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], T]
    ) -> T | ToolMessage:
        try:
            return self._call(request.state, request.tool_call["name"], lambda: handler(request))
        except BaseException as error:
            return self._told(request, error)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[T]]
    ) -> T | ToolMessage:
        try:
            return await self._acall(
                request.state, request.tool_call["name"], lambda: handler(request)
            )
        except BaseException as error:
            return self._told(request, error)

    def _told(self, request: ToolCallRequest, error: BaseException) -> ToolMessage:
        name, id = request.tool_call["name"], request.tool_call["id"]
        if not (self._tell_model and (text := unavailable(name, error))):
            raise error
        return ToolMessage(text, tool_call_id=id, name=name, status="error")

    def node(self, function: F) -> F:
        """Makes a node of your own graph an action, under the `killcord_ticket` in its state.

        It takes a function, or a runnable such as a `ToolNode` or a compiled graph.
        """
        if isinstance(function, Runnable):
            return cast(F, self._runnable_node(function))
        run = cast(Callable[..., Any], function)

        def call(state: Any, *args: Any, **kwargs: Any) -> Any:
            return self._call(state, None, lambda: run(state, *args, **kwargs))

        async def acall(state: Any, *args: Any, **kwargs: Any) -> Any:
            return await self._acall(state, None, lambda: run(state, *args, **kwargs))

        is_async = any(map(inspect.iscoroutinefunction, (run, type(run).__call__)))
        return cast(F, functools.wraps(run, updated=())(acall if is_async else call))

    def _runnable_node(self, runnable: Runnable[Any, Any]) -> Runnable[Any, Any]:
        # LangGraph finds a subgraph by reading these two for the names that they close over.
        def call(state: Any, config: RunnableConfig) -> Any:
            return self._call(state, None, lambda: runnable.invoke(state, config))

        async def acall(state: Any, config: RunnableConfig) -> Any:
            return await self._acall(state, None, lambda: runnable.ainvoke(state, config))

        return RunnableLambda(call, acall, name=runnable.get_name())

    def _guard_step(self, step: Any, begins_a_run: bool) -> None:
        """Makes an action of a node that `create_agent` has built."""
        if not {"func", "afunc"} <= vars(step).keys():
            raise Error("this version of LangChain builds its agents in a way that is not guarded")
        func, afunc = step.func, step.afunc

        def with_ticket(state: Any) -> Any:
            # A hook that is placed before this middleware runs before the run has one.
            kept = self._kept_ticket(state) if begins_a_run else state.get(_KEY)
            return {_KEY: kept or self._new_ticket()}

        def call(state: Any, *args: Any, **kwargs: Any) -> Any:
            return self._call(with_ticket(state), None, lambda: func(state, *args, **kwargs))

        async def acall(state: Any, *args: Any, **kwargs: Any) -> Any:
            async def run() -> Any:
                return (
                    await afunc(state, *args, **kwargs) if afunc else func(state, *args, **kwargs)
                )

            return await self._acall(with_ticket(state), None, run)

        step.func, step.afunc = func and call, acall

    def _kept_ticket(self, state: Any) -> str | None:
        """A stop on an unfinished run must hold, and so must one on a ticket that the caller gave.
        Only a new message starts afresh."""
        kept, run = state.get(_KEY), state.get(_RUN)
        if run and kept == run["taken"] and has_new_message(state["messages"], run["began_with"]):
            return None
        return cast(str | None, kept)

    def _new_ticket(self) -> str:
        return self._ticket_of(current_grant() or self._guard.grant())

    def _ticket_of(self, grant: Grant) -> str:
        with contextlib.suppress(Held):
            return grant.ticket
        # It has none until its guard has heard from a controller.
        with grant.action(wait=self._wait)._paid():
            return grant.ticket

    def _ticket(self, state: Any) -> str:
        kept = state.get(_KEY) if isinstance(state, Mapping) else getattr(state, _KEY, None)
        if current := current_grant():
            ticket = self._ticket_of(current)
            return _native.join_tickets(kept, ticket) if kept else ticket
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
        with action, _Inner(action, self._wait).installed():
            return call()

    async def _acall(self, state: Any, tool: str | None, call: Callable[[], Awaitable[T]]) -> T:
        action = self._action(await self._guard.aredeem(self._ticket(state), wait=self._wait), tool)
        async with action:
            with _Inner(action, self._wait).installed():
                return await call()


def _compile(original: Original, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Other middleware's hooks are nodes of their own, which pass through none of our wrappers, and
    may call a model, as `SummarizationMiddleware` does."""
    hooks = {name: node.runnable for name, node in graph.nodes.items() if name.endswith(_HOOKS)}
    owners = [getattr(getattr(hook, "func", None), "__self__", None) for hook in hooks.values()]
    if ours := next((owner for owner in owners if isinstance(owner, KillcordMiddleware)), None):
        for (name, hook), owner in zip(hooks.items(), owners, strict=True):
            if not isinstance(owner, KillcordMiddleware):
                ours._guard_step(hook, name.endswith(".before_agent"))
    elif f"{KillcordMiddleware.__name__}.before_agent" in graph.nodes:
        raise Error("this version of LangChain builds its agents in a way that is not guarded")
    return original(graph, *args, **kwargs)
