"""For the OpenAI Agents SDK: `killcord.openai_agents.install(guard)`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any

import agents.run_internal.tool_execution
import agents.tool
from agents import FunctionTool, RunHooks, RunResult, RunResultStreaming
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from killcord import Action, Grant, Guard, Refused, _aio
from killcord._context import among, background, current, current_grant, tool_action, unavailable
from killcord._wrapping import Original, when_imported, wrap

__all__ = ["install"]


def install(guard: Guard, *, wait: float | None = None, tell_model: bool = False) -> None:
    """Guards every run in this process: handoffs, `as_tool()` sub-agents and realtime sessions too.

    A run takes the current grant, or a new one. Each model call is an action, and each tool call
    one under `tools/NAME`. A pause or a lapse makes a run wait, for at most `wait` seconds a time.
    With `tell_model`, a stop on a function tool tells the model so, and the run goes on.
    """
    # Every function tool is called through this, even where no hook is. The tool itself must be
    # left as it is, since the SDK's approvals depend on its invoker's type and identity.
    for module in agents.tool, agents.run_internal.tool_execution:
        wrap(module, "_invoke_function_tool_with_metadata", _invoke_tool)
    when_imported("agents.realtime.session", _guard_realtime_sessions)
    set_default_agent_runner(_Runner(guard, wait, tell_model))


async def _invoke_tool(original: Original, *, function_tool: FunctionTool, **call: Any) -> Any:
    if (run := _RUN.get()) is None:
        return await original(function_tool=function_tool, **call)
    try:
        async with tool_action(current(), function_tool.name, run.wait):
            return await original(function_tool=function_tool, **call)
    except BaseException as error:
        if not (run.tell_model and (text := unavailable(function_tool.name, error))):
            raise
        return agents.tool._FunctionToolInvocationResult(text, is_sdk_generated_error=True)


class _Runner(AgentRunner):
    """A sub-agent gets none of its parent's hooks, but it does pass through the default runner."""

    def __init__(self, guard: Guard, wait: float | None, tell_model: bool) -> None:
        self._guard, self._wait, self._tell_model = guard, wait, tell_model

    def new_run(self, hooks: RunHooks[Any] | None = None) -> "_Run":
        return _Run(
            current_grant() or self._guard.grant(),
            self._wait,
            self._tell_model,
            hooks or RunHooks(),
        )

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> RunResult:
        options["hooks"] = run = self.new_run(options.get("hooks"))
        with run.entered(), run.cancellable():
            return await super().run(starting_agent, input, **options)

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> RunResultStreaming:
        options["hooks"] = run = self.new_run(options.get("hooks"))
        with run.entered():
            result = super().run_streamed(starting_agent, input, **options)
        steps = result.run_loop_task
        assert steps is not None

        # The stream raises what this task raises, where a bare cancellation would end it silently.
        async def watch() -> None:
            with run.cancellable():
                await steps

        result.run_loop_task = asyncio.create_task(watch())
        result.run_loop_task.add_done_callback(lambda _: steps.cancel())
        return result


class _Run(RunHooks[Any]):
    """One run's actions. The SDK has hooks for their starts and ends, but not their failures."""

    def __init__(
        self, grant: Grant, wait: float | None, tell_model: bool, users: RunHooks[Any]
    ) -> None:
        self.grant, self.wait, self.tell_model, self._users = grant, wait, tell_model, users
        self._open: list[Action] = []
        self._owners: list[object] = []
        self._watched = [grant]
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(_Run):
                setattr(self, name, getattr(users, name))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _RUN.set(self)
        try:
            with among(self.grant, self._open):
                yield
        finally:
            _RUN.reset(token)

    @contextlib.contextmanager
    def cancellable(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.push(self._end_all)
            stack.enter_context(_aio.Cancelling(self.grant)).grants = self._watched
            yield

    def _end_all(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        stack = contextlib.ExitStack()
        for action in self._open:
            stack.push(action)
        del self._owners[:], self._open[:], self._watched[1:]
        stack.__exit__(kind, error, traceback)

    async def _begin(self, owner: object, action: Action) -> None:
        await _aio.begin(action)
        self._owners.append(owner)
        self._open.append(action)
        self._watched.append(action.grant)

    def _end(self, owner: object) -> None:
        for place in [place for place, other in enumerate(self._owners) if other is owner][:1]:
            del self._owners[place], self._watched[place + 1]
            self._open.pop(place).__exit__(None, None, None)

    async def on_llm_start(self, context: Any, agent: Any, *args: Any, **kwargs: Any) -> None:
        await self._begin(self, self.grant.action("model", wait=self.wait))
        await self._users.on_llm_start(context, agent, *args, **kwargs)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        self._end(self)
        await self._users.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if not isinstance(tool, FunctionTool):
            await self._begin(tool, tool_action(self.grant, tool.name, self.wait))
        await self._users.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        self._end(tool)
        await self._users.on_tool_end(context, agent, tool, result)


_RUN: ContextVar[_Run | None] = ContextVar("killcord.openai_agents", default=None)


class _Conversation:
    """A realtime session, which is an action for as long as its model is connected."""

    def __init__(self, run: _Run) -> None:
        self.run, self.over = run, asyncio.Event()
        self.refusal: Refused | None = None
        self.closing: asyncio.Task[None] | None = None

    async def close_when_over(self, session: Any, action: Action) -> None:
        try:
            with _aio.Cancelling(action.grant):
                await self.over.wait()
        except Refused as refusal:
            self.refusal = refusal
        finally:
            await session.close()
            action.end()


def _conversation(session: Any) -> _Conversation | None:
    return getattr(session, "_killcord", None)


async def _connect(original: Original, session: Any) -> Any:
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        return await original(session)
    earlier, run = _conversation(session), runner.new_run()
    async with run.grant.action("a realtime session", wait=run.wait) as action:
        # The model may call a tool before `original` returns.
        session._killcord = conversation = _Conversation(run)
        try:
            with run.entered():
                await original(session)
        except BaseException:
            session._killcord = earlier
            raise
        action.detach()
        with background():
            conversation.closing = asyncio.create_task(
                conversation.close_when_over(session, action)
            )
    return session


async def _send(original: Original, session: Any, *args: Any, **kwargs: Any) -> Any:
    if (conversation := _conversation(session)) is None:
        return await original(session, *args, **kwargs)
    async with conversation.run.grant.action("model", wait=conversation.run.wait):
        return await original(session, *args, **kwargs)


async def _call_tools(original: Original, session: Any, *args: Any, **kwargs: Any) -> Any:
    if (conversation := _conversation(session)) is None:
        return await original(session, *args, **kwargs)
    try:
        with conversation.run.entered():
            return await original(session, *args, **kwargs)
    except Refused as refusal:
        # Let through, it would end the model's listener, and nobody would hear of it.
        conversation.refusal = refusal
        conversation.over.set()
    finally:
        # The SDK keeps the model's data out of the tracebacks of errors that it has redacted.
        del session, args, kwargs, conversation


async def _events(original: Original, session: Any) -> AsyncIterator[Any]:
    conversation, events = _conversation(session), original(session)
    try:
        async for event in events:
            yield event
        if conversation and conversation.refusal:
            raise conversation.refusal
    finally:
        await events.aclose()
        session = conversation = events = event = None


async def _close(original: Original, session: Any) -> None:
    await original(session)
    if conversation := _conversation(session):
        conversation.over.set()


async def _leave(original: Original, session: Any, kind: Any, *exception: Any) -> None:
    await original(session, kind, *exception)
    if (conversation := _conversation(session)) and conversation.refusal and kind is None:
        raise conversation.refusal


def _guard_realtime_sessions(module: Any) -> None:
    wrappers: dict[str, Original] = {
        "__aenter__": _connect,
        "__aexit__": _leave,
        "__aiter__": _events,
        "approve_tool_call": _call_tools,
        "close": _close,
        "on_event": _call_tools,
        "send_audio": _send,
        "send_message": _send,
    }
    for name, wrapper in wrappers.items():
        wrap(module.RealtimeSession, name, wrapper)
