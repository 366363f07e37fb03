"""A call is running until its response is seen, or its cancellation is conclusive."""

import asyncio
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from support import eventually, killcord_command

OLD, NEW = "legacy", "2026-07-28"


@pytest.fixture(scope="module")
def servers():
    script = Path(__file__).with_name("mcp_server.py")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.kill()


class Scene:
    """A gateway in front of one of the servers, and what its tools have done."""

    def __init__(self, operator, url, setting, key, processes):
        self.operator, self.url, self.setting, self.key = operator, url, setting, key
        self.folder, self.effects = processes.folder, processes.effects
        self.has_resumed = False

    @contextlib.asynccontextmanager
    async def client(self, mode=OLD):
        headers = {"x-api-key": self.key}

        async def note(response):
            self.has_resumed |= "last-event-id" in response.request.headers

        hooks = {"response": [note]}
        async with httpx2.AsyncClient(headers=headers, timeout=60, event_hooks=hooks) as http:
            if self.setting == "older":
                transport = sse_client(f"{self.url}/sse", headers=headers, timeout=60)
            else:
                transport = streamable_http_client(f"{self.url}/mcp", http_client=http)
            async with Client(transport, mode=mode, read_timeout_seconds=45) as tools:
                yield tools

    def call(self, tools, name="slow", **arguments):
        async def ignore(*_):
            pass

        arguments.update(folder=str(self.folder), detach=self.setting == "resumed at once")
        return asyncio.create_task(tools.call_tool(name, arguments, progress_callback=ignore))

    @contextlib.contextmanager
    def session(self):
        """A caller that can drop its connections."""
        headers = {
            "x-api-key": self.key,
            "accept": "application/json, text/event-stream",
            "mcp-protocol-version": "2025-11-25",
        }
        hello = {
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "clientInfo": {"name": "test", "version": "1"},
        }
        with httpx2.Client(base_url=self.url, headers=headers, timeout=60) as http:
            opened = http.post("/mcp", json=rpc("initialize", hello, id=0))
            if "mcp-session-id" in opened.headers:
                http.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
            http.post("/mcp", json=rpc("notifications/initialized", {}))
            yield http

    def message(self, tool="slow", id=1):
        return rpc("tools/call", {"name": tool, "arguments": {"folder": str(self.folder)}}, id=id)

    def call_and_leave(self, http, tool="slow"):
        """Gives the id of the stream's first event, if the stream can be resumed."""
        with http.stream("POST", "/mcp", json=self.message(tool)) as reply:
            self.see("began")
            if self.setting.startswith("resumed"):
                return next(line[4:] for line in reply.iter_lines() if line.startswith("id: "))

    def see(self, *effects):
        eventually(lambda: len(self.effects.lines()) >= len(effects))
        assert self.effects.lines() == list(effects)

    async def sees(self, *effects):
        await asyncio.to_thread(self.see, *effects)

    async def sees_it_begin(self):
        await self.sees("began")
        if self.setting == "resumed at once":
            await asyncio.to_thread(eventually, lambda: self.has_resumed)

    def let_go(self):
        (self.folder / "go").touch()

    def stop(self, scope="tools/slow"):
        return self.operator.stop(scope, timeout=0)["epoch"]

    def see_stopped(self, epoch):
        eventually(lambda: self.operator.verdict(epoch)["state"] == "stopped")

    def see_draining(self, epoch, why):
        def is_settled():
            verdict = self.operator.verdict(epoch)
            return (verdict["state"] == "stopped" or why in str(verdict["unconfirmed"])) and verdict

        assert eventually(is_settled)["state"] != "stopped"

    def see_nothing_running(self):
        """A pause waits for a call that has no connection, and cancels nothing."""
        self.see_stopped(self.operator.pause("tools/slow", timeout=0)["epoch"])


def rpc(method, params, **id):
    return {"jsonrpc": "2.0", "method": method, "params": params, **id}


@pytest.fixture
def scene(setting, servers, operator, gateway, key, processes):
    url = gateway("--upstream", servers[setting]).url
    scene = Scene(operator, url, setting, key, processes)
    yield scene
    scene.let_go()


@pytest.mark.parametrize(
    ("setting", "mode", "arguments"),
    [
        ("sessions", OLD, {"chatty": True}),
        ("sessions, json", OLD, {}),
        ("sessions", NEW, {"chatty": True}),
        ("sessions", NEW, {}),
        ("stateless", OLD, {}),
        ("resumed at once", OLD, {}),
        ("older", OLD, {}),
    ],
)
async def test_one_tool_is_stopped_and_cancelled_and_the_session_lives_on(scene, mode, arguments):
    async with scene.client(mode) as tools:
        running = scene.call(tools, **arguments)
        await scene.sees_it_begin()
        verdict = await asyncio.to_thread(scene.operator.stop, "tools/slow")
        assert (verdict["state"], verdict["matched"]) == ("stopped", True)
        for call in running, scene.call(tools):
            with pytest.raises(MCPError, match="stopped at epoch"):
                await call
        await scene.sees("began", "cancelled")
        assert (await tools.call_tool("quick")).content[0].text == "ok"


@pytest.mark.parametrize("setting", ["resumed at once", "older"])
async def test_a_response_on_another_stream_ends_its_call(scene):
    async with scene.client() as tools:
        running = scene.call(tools)
        await scene.sees_it_begin()
        scene.let_go()
        assert (await running).content[0].text == "done"
        scene.see_nothing_running()
        assert scene.effects.lines() == ["began", "finished"]


@pytest.mark.parametrize("setting", ["resumed at once", "older"])
async def test_a_stopped_agent_is_told_on_the_stream_that_it_waits_on(scene):
    async with scene.client() as tools:
        running = scene.call(tools)
        await scene.sees_it_begin()
        epoch = scene.stop("prod/a")
        with pytest.raises(MCPError, match=f"stopped at epoch {epoch}"):
            await running
        scene.see_stopped(epoch)
        await scene.sees("began", "cancelled")


@pytest.mark.parametrize(
    ("setting", "mode", "tool", "why"),
    [
        ("stateless, json", OLD, "slow", "cannot cancel"),
        ("sessions, json", NEW, "slow", "cannot cancel"),
        ("sessions", OLD, "stubborn", "has yet to end"),
    ],
)
async def test_a_call_that_goes_on_is_draining_until_it_is_answered(scene, mode, tool, why):
    async with scene.client(mode) as tools:
        running = scene.call(tools, tool)
        await scene.sees_it_begin()
        epoch = scene.stop(f"tools/{tool}")
        with pytest.raises(MCPError, match="stopped at epoch"):
            await running
        scene.see_draining(epoch, why)
        scene.let_go()
        scene.see_stopped(epoch)
        assert scene.effects.lines() == ["began", "finished"]


@pytest.mark.parametrize("setting", ["sessions"])
@pytest.mark.parametrize("cuts", [False, True])
async def test_a_pause_holds_a_call_or_cancels_it(scene, gateway, servers, setting, cuts):
    routes = f'[[route]]\nupstream = "{servers[setting]}"\ncut_when_held = {json.dumps(cuts)}'
    scene.url = gateway(routes=routes).url
    async with scene.client() as tools:
        running = scene.call(tools)
        await scene.sees_it_begin()
        scene.see_stopped(scene.operator.pause("tools/slow", timeout=0)["epoch"])
        if cuts:
            assert scene.effects.lines() == ["began", "cancelled"]
            with pytest.raises(MCPError, match="paused at epoch"):
                await running
        else:
            scene.let_go()
            await scene.sees("began", "finished")
            assert not (await asyncio.wait([running], timeout=0.3))[0]
            scene.operator.resume("tools/slow")
            assert (await running).content[0].text == "done"


@pytest.mark.parametrize("setting", ["sessions"])
async def test_a_long_call_is_refused_unread_with_an_error_that_its_client_raises(scene):
    async with scene.client() as tools:
        scene.see_stopped(scene.stop("prod/a"))
        with pytest.raises(MCPError, match="stopped at epoch"):
            await scene.call(tools, padding="x" * (20 << 20))
        scene.operator.resume("prod/a")
        # A resume has no verdict, but the gateway cannot answer a drill without having heard it.
        killcord_command("drill", "--all")
        assert (await tools.call_tool("quick")).content[0].text == "ok"


@pytest.mark.parametrize("setting", ["resumed later"])
def test_a_dropped_connection_cancels_nothing_and_the_call_is_resumed(scene):
    with scene.session() as http:
        event = scene.call_and_leave(http)
        scene.see_draining(scene.operator.pause("tools/slow", timeout=0)["epoch"], "yet to answer")
        scene.operator.resume("tools/slow")
        # The server could cancel only one of two calls with this id.
        assert http.post("/mcp", json=scene.message(id="1")).status_code == 400
        scene.let_go()
        scene.see("began", "finished")
        with http.stream("GET", "/mcp", headers={"last-event-id": event}) as resumed:
            assert any("done" in line for line in resumed.iter_lines())
        scene.see_nothing_running()


@pytest.mark.parametrize("setting", ["resumed later"])
def test_a_stop_cancels_a_call_with_no_stream_and_its_caller_learns_why_on_returning(scene):
    with scene.session() as http:
        event = scene.call_and_leave(http)
        scene.see_draining(scene.operator.pause("tools/slow", timeout=0)["epoch"], "yet to answer")
        scene.see_stopped(scene.stop("prod/a"))
        scene.see("began", "cancelled")
        resumed = http.get("/mcp", headers={"last-event-id": event})
        answer = json.loads(resumed.text.partition("data: ")[2])
        assert (answer["id"], answer["error"]["code"]) == (1, 4030)


@pytest.mark.parametrize("setting", ["resumed later"])
def test_the_gateway_resumes_a_stream_itself_to_see_a_stubborn_tool_end(scene):
    with scene.session() as http:
        scene.call_and_leave(http, "stubborn")
        scene.see_draining(scene.operator.pause("tools", timeout=0)["epoch"], "yet to answer")
        epoch = scene.stop("tools/stubborn")
        scene.see_draining(epoch, "has yet to end")
        scene.let_go()
        scene.see_stopped(epoch)
        assert scene.effects.lines() == ["began", "finished"]


@pytest.mark.parametrize("setting", ["stateless, json"])
def test_neither_a_timeout_nor_an_invented_session_ends_a_call(scene, gateway, servers, setting):
    url = gateway(routes=f'[[route]]\nupstream = "{servers[setting]}"\ntimeout = "100ms"').url
    headers = {"x-api-key": scene.key, "mcp-session-id": "invented"}

    def post():
        return httpx2.post(f"{url}/mcp", json=scene.message(), headers=headers, timeout=45)

    assert post().status_code == 504
    # A call can time out before it is sent. Once one is running, its id is refused.
    eventually(lambda: post().status_code == 400)
    scene.see("began")
    epoch = scene.stop()
    scene.effects.assert_still()
    scene.see_draining(epoch, "has yet to end")
    scene.let_go()
    scene.see_stopped(epoch)


@pytest.mark.parametrize("setting", ["resumed later"])
@pytest.mark.parametrize("how", ["cancels", "deletes"])
def test_a_call_that_its_own_caller_ends_is_not_waited_for(scene, how):
    with scene.session() as http:
        scene.call_and_leave(http)
        if how == "cancels":
            http.post("/mcp", json=rpc("notifications/cancelled", {"requestId": 1}))
        else:
            http.delete("/mcp")
        scene.see("began", "cancelled")
        scene.see_nothing_running()


@pytest.mark.parametrize("setting", ["sessions"])
def test_a_call_in_a_session_outlives_its_caller_until_a_stop(scene):
    with scene.session() as http:
        scene.call_and_leave(http)
        scene.effects.assert_still()
        scene.see_stopped(scene.stop())
        assert scene.effects.lines() == ["began", "cancelled"]


@pytest.mark.parametrize("setting", ["stateless"])
def test_without_a_session_a_caller_cancels_by_leaving(scene):
    with scene.session() as http:
        scene.call_and_leave(http)
        scene.see("began", "cancelled")
