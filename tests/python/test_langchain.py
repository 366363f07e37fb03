import asyncio
import threading
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy
from support import eventually

import killcord
from killcord.langchain import KillcordMiddleware

GO = {"messages": "go"}


def chat(model):
    return ChatOpenAI(model="m", base_url=model.url, api_key="k", max_retries=0)


def tool(name, body):
    return StructuredTool.from_function(
        lambda: body() and "ok", name=name, description=name, handle_tool_error=True
    )


def agent(model, guard, tools, wait=None, **options):
    swallowing = [
        ModelFallbackMiddleware(chat(model)),
        ModelRetryMiddleware(initial_delay=0),
        ToolRetryMiddleware(initial_delay=0),
    ]
    return create_agent(
        chat(model),
        tools,
        middleware=[KillcordMiddleware(guard, wait=wait), *swallowing],
        **options,
    )


@pytest.fixture(params=["invoke", "ainvoke"])
def run(request):
    def run(graph, input=GO):
        return asyncio.create_task(
            asyncio.to_thread(graph.invoke, input)
            if request.param == "invoke"
            else graph.ainvoke(input)
        )

    return run


async def test_a_running_tool_is_draining_and_the_stop_ends_the_run(operator, guard, model, run):
    verdicts = []
    email = tool("Email", lambda: verdicts.append(operator.stop("prod", timeout=1.5)))
    with pytest.raises(killcord.Stopped):
        await run(agent(model, guard, [email]))
    verdict = eventually(lambda: verdicts)[0]
    assert (verdict["state"], len(model.requests), len(verdicts)) == ("fenced", 1, 1)
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"


async def test_a_stop_gets_out_through_retries_and_fallbacks(operator, guard, model, run):
    model.status = 500
    model.may_answer.clear()
    running = run(agent(model, guard, []))
    await asyncio.to_thread(eventually, lambda: model.requests)
    await asyncio.to_thread(operator.stop, "prod", timeout=1)
    model.may_answer.set()
    with pytest.raises(killcord.Stopped):
        await running
    assert len(model.requests) == 1


async def test_a_sub_agent_without_the_middleware_is_covered(operator, guard, model, run):
    effects = []
    sub_agent = create_agent(chat(model), [tool("email", lambda: effects.append("sent"))])
    parent = agent(model, guard, [tool("delegate", lambda: sub_agent.invoke(GO))])
    assert (await run(parent))["messages"][-1].content == "done"
    operator.stop("tools/email")
    with pytest.raises(killcord.Stopped, match="tools/email"):
        await run(parent)
    assert effects == ["sent"]


async def test_a_pause_makes_the_run_wait(operator, guard, model, run):
    effects = []
    tools = [tool("email", lambda: effects.append("sent"))]
    operator.pause("tools/email")
    with pytest.raises(killcord.Held):
        await run(agent(model, guard, tools, wait=0.1))
    running = run(agent(model, guard, tools))
    await asyncio.to_thread(eventually, lambda: len(model.requests) == 2)
    await asyncio.sleep(0.3)
    assert not effects
    operator.resume("tools/email")
    assert ((await running)["messages"][-1].content, effects) == ("done", ["sent"])


def test_a_restart_does_not_revive_a_stopped_thread(operator, guard, model, tmp_path):
    effects, thread = [], {"configurable": {"thread_id": "1"}}
    tools = [tool("email", lambda: effects.append("sent"))]
    with SqliteSaver.from_conn_string(str(tmp_path / "threads")) as saver:
        agent(model, guard, tools, checkpointer=saver, interrupt_before=["tools"]).invoke(
            GO, thread
        )
    guard.close()
    operator.stop("prod")
    operator.resume("prod")

    with (
        SqliteSaver.from_conn_string(str(tmp_path / "threads")) as saver,
        killcord.connect("prod/agent", watch="tools") as guard,
    ):
        restarted = agent(model, guard, tools, checkpointer=saver)
        for again in None, {"messages": []}:
            with pytest.raises(killcord.Stopped):
                restarted.invoke(again, thread)
        assert not effects
        assert restarted.invoke({**GO, "killcord_ticket": None}, thread)["killcord_ticket"] is None
        assert effects == ["sent"]


async def test_a_graph_of_your_own(operator, guard, run):
    class State(TypedDict):
        killcord_ticket: str

    gate, stopped, effects = KillcordMiddleware(guard), threading.Event(), []

    def first(state: State):
        operator.stop("jobs/7", timeout=1)
        stopped.set()

    graph = StateGraph(State)
    graph.add_node("first", gate.node(first))
    graph.add_node(
        "second", gate.node(lambda state: effects.append(state)), retry_policy=RetryPolicy()
    )
    graph.add_edge(START, "first").add_edge("first", "second")
    with pytest.raises(killcord.Stopped):
        await run(graph.compile(), {"killcord_ticket": guard.grant().derive("jobs/7").ticket})
    assert stopped.wait(30) and not effects


@pytest.mark.parametrize("place", [0, 1])
async def test_another_middlewares_model_call_is_an_action_too(operator, guard, model, run, place):
    middleware = [
        SummarizationMiddleware(chat(model), trigger=("messages", 2), keep=("messages", 1))
    ]
    middleware.insert(place, KillcordMiddleware(guard))
    graph, talk = create_agent(chat(model), [], middleware=middleware), {"messages": [*"abc"]}
    assert (await run(graph, talk))["messages"][-1].content == "done"
    assert len(model.requests) == 2

    model.may_answer.clear()
    running = run(graph, talk)
    await asyncio.to_thread(eventually, lambda: len(model.requests) == 3)
    assert (await asyncio.to_thread(operator.pause, "prod", timeout=1))["state"] != "stopped"
    await asyncio.to_thread(operator.stop, "prod", timeout=1)
    model.may_answer.set()
    with pytest.raises(killcord.Stopped):
        await running
    assert len(model.requests) == 3


@pytest.mark.parametrize("kind", ["tools", "subgraph"])
async def test_a_tool_node_or_a_subgraph_can_be_a_node(operator, guard, run, kind):
    class State(MessagesState):
        killcord_ticket: str

    def around(node):
        return StateGraph(State).add_node("node", node).add_edge(START, "node").compile()

    effects = []
    node = ToolNode([tool("email", lambda: effects.append("sent"))])
    graph = around(KillcordMiddleware(guard).node(node if kind == "tools" else around(node)))
    assert len(list(graph.get_subgraphs())) == (kind == "subgraph")
    asked = AIMessage("", tool_calls=[{"name": "email", "args": {}, "id": "1"}])
    state = {"messages": [asked], "killcord_ticket": guard.grant().ticket}
    assert (await run(graph, state))["messages"][-1].type == "tool"
    operator.stop("tools/email")
    with pytest.raises(killcord.Stopped, match="tools/email"):
        await run(graph, state)
    assert effects == ["sent"]


async def test_a_stopped_tool_can_be_told_to_the_model(operator, guard, model, run):
    ran = []
    middleware = [KillcordMiddleware(guard, tell_model=True)]
    graph = create_agent(chat(model), [tool("email", lambda: ran.append(1))], middleware=middleware)
    operator.stop("tools/email")
    assert ((await run(graph))["messages"][-1].content, ran) == ("done", [])
    assert "unavailable" in model.requests[-1]["messages"][-1]["content"]
    operator.stop("prod")
    with pytest.raises(killcord.Stopped):
        graph.invoke(GO)


def test_a_new_message_starts_a_new_run_on_a_thread_that_was_cut(operator, guard, model, tmp_path):
    def cut_once():
        if len(model.requests) == 1:
            operator.resume(operator.stop("prod", timeout=0)["epoch"])
            eventually(killcord.current()._ended)
            killcord.current().check()
        return True

    thread = {"configurable": {"thread_id": "t"}}
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        graph = agent(model, guard, [tool("email", cut_once)], checkpointer=saver)
        for again in GO, None, {"messages": []}:
            with pytest.raises(killcord.Stopped):
                graph.invoke(again, thread)
        guard.redeem(eventually(lambda: fresh_ticket(guard)))
        assert graph.invoke({"messages": "hello"}, thread)["messages"][-1].content == "done"
    roles = [message["role"] for message in model.requests[1]["messages"]]
    assert roles == ["user", "assistant", "tool", "user"]


def fresh_ticket(guard):
    try:
        return guard.grant().ticket
    except killcord.Stopped:
        return None


def test_a_new_message_does_not_revive_a_ticket_that_its_caller_gave(
    operator, guard, model, tmp_path
):
    job = {"messages": "go", "killcord_ticket": guard.grant().ticket}
    operator.resume(operator.stop("prod")["epoch"])
    eventually(lambda: fresh_ticket(guard))
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        graph = agent(model, guard, [], checkpointer=saver)
        for delivery in job, job, GO:
            with pytest.raises(killcord.Stopped):
                graph.invoke(delivery, {"configurable": {"thread_id": "t"}})
    assert model.requests == []
