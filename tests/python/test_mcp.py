import asyncio
import os
import sys

import pytest
from mcp import Client, MCPError, StdioServerParameters
from support import eventually

from killcord.mcp import HELD, STOPPED

SERVER = """
    import asyncio
    from mcp.server.mcpserver import MCPServer
    from killcord.mcp import KillcordMiddleware

    guard = killcord.connect("prod/server", watch="tools")
    gate = KillcordMiddleware(guard, wait=0.2, tell_model="TELL" in os.environ)
    server = MCPServer("test", middleware=[gate])

    @server.tool()
    async def slow() -> None:
        effect("slow")
        await asyncio.sleep(60)

    @server.tool()
    def blocking() -> None:
        effect("blocking")
        while not os.path.exists("finish"):
            time.sleep(0.02)

    @server.tool()
    async def nested() -> str:
        killcord.current().derive("tools/slow").check()
        return "ok"

    server.run()
"""


def client(processes):
    script = processes.write("server.py", SERVER)
    return Client(
        StdioServerParameters(
            command=sys.executable, args=[script], env=dict(os.environ), cwd=processes.folder
        )
    )


async def code_of(call):
    with pytest.raises(MCPError, match="killcord") as raised:
        await call
    return raised.value.code


async def test_a_refusal_reaches_the_caller_and_the_server_lives_on(operator, processes):
    async with client(processes) as server:
        running = asyncio.create_task(server.call_tool("slow"))
        await asyncio.to_thread(eventually, processes.effects.lines)
        assert operator.stop("tools/slow")["state"] == "stopped"
        for call in running, server.call_tool("slow"), server.call_tool("nested"):
            assert await code_of(call) == STOPPED
        assert processes.effects.lines() == ["slow"]
        operator.pause("tools/nested")
        assert await code_of(server.call_tool("nested")) == HELD
        operator.resume(epoch=[2, 3])
        await asyncio.sleep(1.2)
        assert (await server.call_tool("nested")).content[0].text == "ok"


async def test_a_blocking_tool_is_draining_until_it_returns(operator, processes):
    async with client(processes) as server:
        running = asyncio.create_task(server.call_tool("blocking"))
        await asyncio.to_thread(eventually, processes.effects.lines)
        verdict = operator.stop("prod", timeout=1.5)
        assert verdict["state"] == "fenced"
        (processes.folder / "finish").touch()
        assert await code_of(running) == STOPPED
        assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"


async def test_a_stopped_tool_can_be_told_to_the_model(processes, operator, monkeypatch):
    monkeypatch.setenv("TELL", "1")
    operator.stop("tools/slow")
    async with client(processes) as caller:
        result = await caller.call_tool("slow")
        assert result.is_error and "unavailable" in result.content[0].text
        await asyncio.to_thread(operator.stop, "prod")
        assert await code_of(caller.call_tool("nested")) == STOPPED
    assert processes.effects.lines() == []
