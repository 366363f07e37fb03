import asyncio
import contextlib
import threading

import pytest
from pydantic_ai import Agent, Tool
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support import eventually, set_budget, settled_spending

import killcord
import killcord.pydantic_ai
from killcord.pydantic_ai import install


@pytest.fixture
def chat(guard, model, monkeypatch):
    monkeypatch.setattr(killcord.pydantic_ai, "_installed", None)
    install(guard)
    return OpenAIChatModel("m", provider=OpenAIProvider(base_url=model.url, api_key="k"))


async def plain(agent):
    return (await agent.run("go")).output


async def streamed(agent):
    async with agent.run_stream("go") as result:
        return [text async for text in result.stream_text(debounce_by=None)][-1]


async def events(agent):
    async with agent.run_stream_events("go") as stream:
        return [event async for event in stream][-1].result.output


async def blocking(agent):
    return (await asyncio.to_thread(agent.run_sync, "go")).output


async def stop_while_draining(operator, scope):
    epoch = operator.stop(scope, timeout=0)["epoch"]
    await asyncio.to_thread(eventually, lambda: operator.verdict(epoch)["state"] != "committed")
    verdict = await asyncio.to_thread(operator.verdict, epoch, wait=0.5)
    assert verdict["counts"]["draining"] == 1
    return verdict


each_way = pytest.mark.parametrize("run", [plain, streamed, events, blocking])


@each_way
async def test_a_pause_waits_and_a_stop_on_a_tool_ends_the_run(operator, chat, model, run):
    sent = []
    agent = Agent(chat, tools=[Tool(lambda: sent.append(1), name="email")])
    operator.pause("tools/email")
    running = asyncio.create_task(run(agent))
    await asyncio.to_thread(eventually, lambda: model.requests)
    await asyncio.sleep(0.3)
    assert not sent
    operator.resume("tools/email")
    assert (await running, sent) == ("done", [1])

    operator.stop("tools/email")
    with pytest.raises(killcord.Stopped):
        await run(agent)
    assert (sent, len(model.requests)) == ([1], 3)


@pytest.mark.parametrize("run", [streamed, events])
async def test_a_stream_that_is_cut_is_never_taken_for_an_answer(operator, chat, run):
    began, closed = asyncio.Event(), []

    async def halting(_messages, _info):
        try:
            yield "half"
            began.set()
            await asyncio.sleep(100)
        finally:
            closed.append(True)

    running = asyncio.create_task(run(Agent(FunctionModel(stream_function=halting))))
    await began.wait()
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"
    assert closed
    with pytest.raises(killcord.Stopped):
        await running


async def test_a_stop_gets_through_a_fallback(operator, chat, model):
    model.may_answer.clear()
    running = asyncio.create_task(plain(Agent(FallbackModel(chat, chat))))
    await asyncio.to_thread(eventually, lambda: model.requests)
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"
    with pytest.raises(killcord.Stopped):
        await running
    assert len(model.requests) == 1


async def test_a_sub_agents_blocking_tool_is_draining_until_it_returns(operator, chat, model):
    began, may_end = threading.Event(), threading.Event()
    inner = Agent(chat, tools=[Tool(lambda: began.set() or may_end.wait(45), name="email")])

    async def delegate():
        return await plain(inner)

    running = asyncio.create_task(plain(Agent(chat, tools=[delegate])))
    await asyncio.to_thread(began.wait, 45)
    verdict = await stop_while_draining(operator, "tools/email")
    may_end.set()
    with pytest.raises(killcord.Stopped):
        await running
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"
    assert len(model.requests) == 2


async def test_the_model_can_be_told_and_a_tool_counts_once(operator, guard, chat, model):
    install(guard, tell_model=True)
    set_budget("b", "tools/email", 100, "wait")
    send = killcord.guarded("tools/email")(lambda: "sent")
    agent = Agent(chat, tools=[Tool(lambda: send(), name="email")])
    assert await plain(agent) == "done"
    assert settled_spending("b") == 1
    operator.stop("tools/email")
    assert await plain(agent) == "done"
    assert "an operator has stopped it" in model.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("kind", ["instructions", "output_validator"])
async def test_a_blocking_callback_is_draining_until_it_returns(operator, chat, kind):
    began, may_end = threading.Event(), threading.Event()

    def block():
        began.set(), may_end.wait(45)
        return "text"

    agent = Agent(chat)
    getattr(agent, kind)(block if kind == "instructions" else lambda output: block())
    running = asyncio.create_task(plain(agent))
    await asyncio.to_thread(began.wait, 45)
    await stop_while_draining(operator, "prod")
    may_end.set()
    with pytest.raises(killcord.Stopped):
        await running


async def test_a_tools_validator_is_draining_while_it_blocks_the_loop(operator, chat):
    verdicts = []

    def validate(_context):
        verdicts.append(operator.stop("prod", timeout=1))

    with pytest.raises(killcord.Stopped):
        await plain(Agent(chat, tools=[Tool(lambda: 1, name="email", args_validator=validate)]))
    assert verdicts[0]["state"] != "stopped"


async def endless(_messages, _info):
    for _ in range(3000):
        yield "word "
        await asyncio.sleep(0.02)


async def test_a_generators_reader_gets_the_stop_with_its_next_item(operator, chat):
    async def words():
        async with Agent(FunctionModel(stream_function=endless)).run_stream("go") as result:
            async for text in result.stream_text(delta=True):
                yield text

    reading = words()
    await anext(reading)
    assert (await asyncio.to_thread(operator.stop, "prod"))["state"] == "stopped"
    with pytest.raises(killcord.Stopped):
        [text async for text in reading]


@pytest.mark.parametrize("read", [lambda it: it.get_output(), lambda it: list(it.stream_text())])
def test_a_blocking_stream_that_is_cut_raises(operator, chat, read):
    result = Agent(FunctionModel(stream_function=endless)).run_stream_sync("go")
    operator.stop("prod", timeout=1)
    with pytest.raises(killcord.Stopped):
        read(result)
    with contextlib.suppress(killcord.Stopped):
        result.__exit__(None, None, None)
