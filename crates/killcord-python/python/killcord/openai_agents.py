"""For the OpenAI Agents SDK: `killcord.openai_agents.install(guard)`."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from agents import FunctionTool, RunHooks, RunResult, RunResultStreaming
from agents.run import AgentRunner, set_default_agent_runner

from killcord import Action, Grant, Guard, _aio, _threads
from killcord._context import CURRENT, current, tool_action

__all__ = ["install"]


def install(guard: Guard, *, wait: float | None = None) -> None:
    """Guards every run in this process, those of handoffs and `as_tool()` sub-agents included.

    A run takes the current grant, or a new one. Each model call is an action, and each tool call
    one under `tools/NAME`. A pause or a lapse makes a run wait, for at most `wait` seconds a time.
    """
    set_default_agent_runner(_Runner(guard, wait))


class _Runner(AgentRunner):
    """A sub-agent gets none of its parent's hooks, but it does pass through the default runner."""

    def __init__(self, guard: Guard, wait: float | None) -> None:
        self._guard, self._wait = guard, wait

    def _prepare(self, options: dict[str, Any]) -> "_Run":
        options["hooks"] = run = _Run(
            CURRENT.get() or self._guard.grant(), self._wait, options.get("hooks") or RunHooks()
        )
        return run

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> RunResult:
        run = self._prepare(options)
        with run.entered(), run.cancellable():
            return await super().run(starting_agent, input, **options)

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> RunResultStreaming:
        run = self._prepare(options)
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

    def __init__(self, grant: Grant, wait: float | None, users: RunHooks[Any]) -> None:
        self.grant, self.wait, self._users = grant, wait, users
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
            with self.grant, _threads.counted_in(self._open):
                yield
        finally:
            _RUN.reset(token)

    @contextlib.contextmanager
    def cancellable(self) -> Iterator[None]:
        try:
            with _aio.Cancelling(self.grant) as cancelling:
                cancelling.grants = self._watched
                yield
        finally:
            while self._owners:
                self._end(self._owners[0])

    async def _begin(self, owner: object, action: Action) -> None:
        await _aio.begin(action)
        self._owners.append(owner)
        self._open.append(action)
        self._watched.append(action.grant)

    def _end(self, owner: object) -> None:
        for place in [place for place, other in enumerate(self._owners) if other is owner][:1]:
            del self._owners[place], self._watched[place + 1]
            self._open.pop(place).end()

    async def on_llm_start(self, context: Any, agent: Any, *args: Any, **kwargs: Any) -> None:
        await self._begin(self, self.grant.action("model", wait=self.wait))
        await self._users.on_llm_start(context, agent, *args, **kwargs)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        self._end(self)
        await self._users.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if not isinstance(tool, FunctionTool):
            await self._begin(tool, tool_action(self.grant, tool.name, self.wait))
        elif not isinstance(tool.on_invoke_tool, _Invoker):
            tool.on_invoke_tool = _Invoker(tool.name, tool.on_invoke_tool)
        await self._users.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        self._end(tool)
        await self._users.on_tool_end(context, agent, tool, result)


_RUN: ContextVar[_Run | None] = ContextVar("killcord.openai_agents", default=None)


class _Invoker:
    """Puts the action around a function tool itself, which may outlast its run's cancellation."""

    def __init__(self, name: str, invoke: Callable[[Any, str], Awaitable[Any]]) -> None:
        functools.update_wrapper(self, invoke, updated=())
        self._name, self._invoke = name, invoke

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_invoke"), name)

    async def __call__(self, context: Any, arguments: str) -> Any:
        if (run := _RUN.get()) is None:
            return await self._invoke(context, arguments)
        async with tool_action(current(), self._name, run.wait):
            return await self._invoke(context, arguments)
