import asyncio

import pytest
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    RunHooks,
    Runner,
    function_tool,
    handoff,
    set_tracing_disabled,
)
from agents.extensions.handoff_filters import remove_all_tools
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
