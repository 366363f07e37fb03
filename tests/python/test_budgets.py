import asyncio
import signal
import threading

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from support import budget_counts, eventually, set_budget, settled_spending
from test_langchain import GO, agent
from test_mcp import client

import killcord
from killcord.langchain import KillcordMiddleware


def test_an_allowance_is_fetched_even_for_a_caller_that_waits_for_no_hold(guard):
    set_budget("b", "tools", 4, "wait")
    email = guard.grant().derive("tools/email")

    def send():
        with email.action(wait=0):
            pass

    async def asend():
        async with email.action(wait=0):
            pass

    for _ in range(2):
        send()
        asyncio.run(asend())
    for attempt in send, lambda: asyncio.run(asend()):
        with pytest.raises(killcord.Held, match="`b` has too little left") as held:
            attempt()
        assert held.type is killcord.Held
    email.check()


def test_a_program_spends_a_unit_of_its_own(guard):
    set_budget("b", "prod", 100, "stop", "--unit", "emails")
    grant, sent = guard.grant(), 0
    with pytest.raises(killcord.Stopped, match="90 was spent, and 30 more"):
        for _ in range(9):
            with grant.action(spend={" Emails ": 30}):
                sent += 30
    assert sent == 90
    for bad in {"emails": -1}, {"e mails": 1}, {"emails": float("nan")}:
        with pytest.raises(killcord.Invalid):
            grant.action(spend=bad)


def test_layers_count_once_and_every_retry_and_stream_counts(guard):
    set_budget("b", "tools/email", 100, "wait")
    layer = killcord.guarded("tools/email")

    @layer
    @layer
    def send():
        pass

    @layer
    def retrying():
        for _ in range(3):
            send()

    @layer
    @layer
    async def asend():
        pass

    @layer
    def stream():
        return (item for item in range(5))

    with guard.grant():
        send()
        retrying()
        asyncio.run(asend())
        asyncio.run(layer(lambda: asend())())
        assert len(list(stream())) == 5
    assert settled_spending("b") == 7


def test_a_tool_under_langchains_middleware_and_the_decorator_counts_once(guard, model):
    set_budget("b", "tools/email", 100, "wait")
    send = killcord.guarded("tools/email")(lambda: "sent")
    tool = StructuredTool.from_function(lambda: send(), name="email", description="email")
    agent(model, guard, [tool]).invoke(GO)
    asyncio.run(agent(model, guard, [tool]).ainvoke(GO))
    assert settled_spending("b") == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_of_one_tool_that_overlap_count_once_each(guard, is_async):
    set_budget("b", "tools/email", 100, "wait")
    send = killcord.guarded("tools/email")(lambda: "sent")
    arrivals, later_has_ended = [], threading.Event()

    def email():
        arrivals.append(me := object())
        if arrivals[0] is me:
            assert later_has_ended.wait(45)
        return send()

    class Ends(BaseCallbackHandler):
        def on_tool_end(self, *_args, **_kwargs):
            threading.Timer(0.1, later_has_ended.set).start()

    tool = StructuredTool.from_function(email, description="email", callbacks=[Ends()])
    graph = StateGraph(MessagesState)
    graph.add_node("tools", KillcordMiddleware(guard).node(ToolNode([tool])))
    graph.add_edge(START, "tools")
    calls = [{"name": "email", "args": {}, "id": str(number)} for number in range(2)]
    state = {"messages": [{"role": "ai", "content": "", "tool_calls": calls}]}
    with guard.grant():
        asyncio.run(graph.compile().ainvoke(state)) if is_async else graph.compile().invoke(state)
    assert settled_spending("b") == 2


@pytest.mark.parametrize(
    ("at", "counted"), [([], 6), (["--at", "caller"], 3), (["--at", "server"], 3)]
)
def test_the_budget_says_whether_the_caller_or_the_server_counts(guard, processes, at, counted):
    set_budget("b", "tools/nested", 100, "wait", *at)

    async def call():
        async with client(processes) as server:
            for _ in range(3):
                async with guard.grant().derive("tools/nested").action():
                    await server.call_tool("nested")
            assert await asyncio.to_thread(settled_spending, "b") == counted

    asyncio.run(call())


def test_a_fork_inherits_no_allowance_and_gives_back_its_own(processes):
    set_budget("b", "prod", 120, "wait")
    process = processes.python("""
        grant = killcord.connect("prod/a").grant()
        def work(times):
            for _ in range(times):
                with grant.action(wait=5):
                    effect()
        work(20)
        for _ in range(4):
            if os.fork() == 0:
                work(20)
                os._exit(0)
        for _ in range(4):
            os.wait()
        work(100)
    """)
    assert process.wait(40) == 1
    assert len(processes.effects.lines()) == 120
    eventually(lambda: budget_counts("b")[0]["spent"] == 120)


def test_a_call_that_retries_by_recursion_counts_each_time(guard):
    set_budget("b", "tools/email", 100, "wait")
    email = guard.grant().derive("tools/email")

    @killcord.guarded("tools/email")
    @killcord.guarded("tools/email/smtp")
    def send(tries):
        return tries and send(tries - 1)

    def plain(tries):
        with email.action():
            return tries and plain(tries - 1)

    with email:
        send(9)
    plain(9)
    assert settled_spending("b") == 20


@pytest.mark.parametrize("ending", ["pool", "signal"])
def test_a_process_that_sigterm_ends_gives_back_its_allowance(processes, ending):
    set_budget("b", "prod", 1000, "wait")
    process = processes.python(f"""
        import multiprocessing, signal
        grant = killcord.connect("prod/a").grant()
        def work(_):
            with grant.action():
                pass
        if "{ending}" == "pool":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(work, range(40))
        else:
            list(map(work, range(40)))
        signal.raise_signal(signal.SIGTERM)
    """)
    assert process.wait(40) == -signal.SIGTERM
    assert (settled_spending("b"), budget_counts("b")[0]["lost"]) == (40, 0)
