import asyncio

import pytest
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    RunHooks,
    Runner,
    RunState,
    function_tool,
    handoff,
    set_tracing_disabled,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.realtime import RealtimeAgent, RealtimeModelToolCallEvent, RealtimeRunner
from agents.realtime.testing import ScriptedRealtimeModel
from agents.run import set_default_agent_runner
from openai import AsyncOpenAI
from support import eventually

import killcord
from killcord.openai_agents import install


@pytest.fixture
def agent(guard, model):
    set_tracing_disabled(True)
    install(guard)
    chat = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=model.url, api_key="k"))
    yield lambda name="agent", **options: Agent(name, model=chat, **options)
    set_default_agent_runner(None)


def tool(name, body):
    def call() -> str:
        body()
        return "ok"

    return function_tool(call, name_override=name)


async def streamed(agent):
    result = Runner.run_streamed(agent, "go")
    async for _ in result.stream_events():
        pass
    return result


@pytest.fixture(params=["run", "run_streamed", "run_sync"])
def run(request):
    ways = {
        "run": lambda agent: Runner.run(agent, "go"),
        "run_streamed": streamed,
        "run_sync": lambda agent: asyncio.to_thread(Runner.run_sync, agent, "go"),
    }
    return lambda agent: asyncio.create_task(ways[request.param](agent))


async def test_a_blocking_tool_is_draining_and_the_stop_ends_the_run(operator, agent, model, run):
    verdicts = []
    with pytest.raises(killcord.Stopped):
        await run(
            agent(
                tools=[
                    tool(
                        "email", lambda: verdicts.append(operator.stop("tools/email", timeout=1.5))
                    )
                ]
            )
        )
    verdict = eventually(lambda: verdicts)[0]
    assert (verdict["state"], len(model.requests)) == ("fenced", 1)
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"


async def test_a_stop_cancels_a_model_call(operator, agent, model, run):
    model.may_answer.clear()
    running = run(agent())
    await asyncio.to_thread(eventually, lambda: model.requests)
    pause = await asyncio.to_thread(operator.pause, "prod", timeout=1)
    assert pause["unconfirmed"][0]["note"] == "model"
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"
    with pytest.raises(killcord.Stopped):
        await running


@pytest.mark.parametrize("link", ["as_tool", "handoff"])
async def test_sub_agents_are_covered(operator, agent, run, link):
    effects = []
    sub_agent = agent(
        "sub", tools=[tool("email", lambda: effects.append(repr(killcord.current())))]
    )
    if link == "handoff":
        parent = agent(handoffs=[handoff(sub_agent, input_filter=remove_all_tools)])
    else:
        parent = agent(tools=[sub_agent.as_tool("delegate", "delegate")])
    assert (await run(parent)).final_output == "done"
    operator.stop("tools/email")
    with pytest.raises(killcord.Stopped, match="tools/email"):
        await run(parent)
    assert len(effects) == 1
    assert ("tools/delegate" in effects[0]) == (link == "as_tool")


async def test_a_pause_makes_the_run_wait_and_the_users_hooks_still_run(
    operator, guard, agent, model
):
    events = []

    class Hooks(RunHooks):
        async def on_agent_end(self, *_):
            events.append("end")

    emailing = agent(tools=[tool("email", lambda: events.append("sent"))])
    operator.pause("tools")
    running = asyncio.create_task(Runner.run(emailing, "go", hooks=Hooks()))
    await asyncio.to_thread(eventually, lambda: model.requests)
    install(guard, wait=0.3)
    with pytest.raises(killcord.Held):
        await Runner.run(emailing, "go")
    assert not events
    operator.resume("tools")
    assert ((await running).final_output, events) == ("done", ["sent", "end"])


async def test_approvals_work_as_they_do_without_the_adapter(agent, model):
    deleted = []

    async def unless_dry(_context, arguments, _call):
        await asyncio.sleep(0.01)
        return not arguments["dry_run"]

    @function_tool(needs_approval=unless_dry)
    def delete(dry_run: bool) -> str:
        deleted.append(dry_run)
        return "ok"

    invoker, deleting = delete.on_invoke_tool, agent(tools=[delete])
    model.argument = True
    for result in await asyncio.gather(*(Runner.run(deleting, "go") for _ in range(2))):
        assert result.final_output == "done"
    model.argument = "false"
    assert (await Runner.run(deleting, "go")).interruptions
    assert (deleted, delete.on_invoke_tool) == ([True, True], invoker)


async def test_a_saved_run_that_resumes_inside_a_sub_agent_obeys_a_stop_on_it(operator, agent):
    effects = []

    def build():
        email = function_tool(lambda: effects.append("sent"), name_override="email")
        email.needs_approval = True
        return agent(tools=[agent("sub", tools=[email]).as_tool("delegate", "delegate")])

    saved = (await Runner.run(build(), "go")).to_state().to_string()
    operator.stop("tools/delegate")
    state = await RunState.from_string(parent := build(), saved)
    state.approve(*state.get_interruptions())
    with pytest.raises(killcord.Stopped, match="tools/delegate"):
        await Runner.run(parent, state)
    assert not effects


@pytest.mark.parametrize("scope", ["prod", "tools/email"])
@pytest.mark.parametrize("in_tasks", [True, False])
async def test_a_stop_ends_a_realtime_session(operator, agent, scope, in_tasks):
    effects, model = [], ScriptedRealtimeModel(strict=False)
    talker = RealtimeAgent("talker", tools=[tool("email", lambda: effects.append("sent"))])
    runner = RealtimeRunner(talker, model=model, config={"async_tool_calls": in_tasks})
    with pytest.raises(killcord.Stopped, match=scope):
        async with await runner.run() as session:
            await model.emit(RealtimeModelToolCallEvent("email", "1", "{}"))
            await asyncio.to_thread(eventually, lambda: effects)
            assert (await asyncio.to_thread(operator.stop, scope))["state"] == "stopped"
            if scope == "tools/email":
                await model.emit(RealtimeModelToolCallEvent("email", "2", "{}"))
            else:
                assert model.closed
            async for _ in session:
                pass
            pytest.fail("the session ended as if it were finished")
    assert (effects, model.closed) == (["sent"], True)
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"


def test_an_sdk_that_lacks_the_private_name_is_refused(guard, monkeypatch):
    monkeypatch.delattr("agents.tool._invoke_function_tool_with_metadata")
    with pytest.raises(killcord.Error, match="cannot be guarded"):
        install(guard)


async def test_a_stopped_tool_can_be_told_to_the_model(agent, guard, operator, model):
    install(guard, tell_model=True)
    operator.stop("tools/email")
    ran = []
    result = await Runner.run(agent(tools=[tool("email", lambda: ran.append(1))]), "go")
    assert (result.final_output, ran) == ("done", [])
    assert "unavailable" in str(model.requests[-1]["messages"][-1]["content"])
