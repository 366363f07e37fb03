import asyncio
import contextlib
import gzip
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from support import accepts, eventually, free_address

SERVER = """
    import asyncio
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.server.transport_security import TransportSecuritySettings

    server = MCPServer("test", log_level="ERROR")

    @server.tool()
    async def slow(context: Context, chatty: bool) -> None:
        if chatty:
            await context.report_progress(1)
        effect("began")
        try:
            await asyncio.sleep(60)
        finally:
            effect("cancelled")

    @server.tool()
    def quick() -> str:
        return "ok"

    any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    server.run("streamable-http", host={!r}, port={}, json_response={}, transport_security=any_host)
"""


async def ignore(*_):
    pass


@pytest.mark.parametrize(
    ("mode", "plain_json", "chatty"),
    [
        ("legacy", False, True),
        ("legacy", True, False),
        ("2026-07-28", False, True),
        ("2026-07-28", False, False),
    ],
)
async def test_one_tool_is_stopped_and_cancelled_and_the_session_lives_on(
    operator, gateway, processes, key, mode, plain_json, chatty
):
    host, port = address = free_address()
    processes.python(SERVER.format(host, port, plain_json))
    eventually(lambda: accepts(address))
    url = gateway("--upstream", f"http://{host}:{port}").url
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(
            httpx2.AsyncClient(headers={"authorization": f"Bearer {key}"}, timeout=60)
        )
        tools = await stack.enter_async_context(
            Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode)
        )
        running = asyncio.create_task(
            tools.call_tool("slow", {"chatty": chatty}, progress_callback=ignore)
        )
        await asyncio.to_thread(eventually, processes.effects.lines)
        verdict = operator.stop("tools/slow")
        assert (verdict["state"], verdict["matched"]) == ("stopped", True)
        for call in running, tools.call_tool("slow", {"chatty": False}):
            with pytest.raises(MCPError, match="stopped at epoch"):
                await call
        eventually(lambda: processes.effects.lines() == ["began", "cancelled"])
        assert (await tools.call_tool("quick")).content[0].text == "ok"


def test_no_spelling_or_shape_gets_a_stopped_tool_through(operator, gateway, upstream, key):
    url = gateway("--upstream", upstream.url, "--mcp").url
    operator.stop("tools/rm")

    def post(body, method="POST", **headers):
        headers = {
            "x-api-key": key,
            "content-type": "application/json",
            **{name.replace("_", "-"): value for name, value in headers.items()},
        }
        return httpx2.request(method, f"{url}/rpc", content=body, headers=headers).status_code

    call = '{"id":1,"method":"tools/call","params":{"name":"rm"}}'
    for body in [
        call,
        call.replace("rm", "RM"),
        call.replace("rm", r"r\u006d"),
        call.replace("/", r"\/"),
        call.replace('"id":1,', ""),
        call.replace("tools", "Tools"),
        call.replace("name", r"n\u0061me"),
    ]:
        assert post(body, mcp_name="ls") == post(body, "PUT") == 403, body
    for body in [
        f"[{call}]",
        f'{{"method":"ping"}}{call}',
        "\ufeff" + call,
        call.encode("utf-16"),
        call[:-1] + ",}",
        call.replace('"rm"', '"rm","name":"ls"'),
        call.replace('"name":"rm"', '"name":"ls","Name":"rm"'),
        call.replace('"params"', '"params":{"name":"ls"},"param\u017f"'),
        call.replace('"id":1', '"id":1,"METHOD":"ping"'),
        call.replace('"rm"', '["rm"]'),
        call.replace('{"name":"rm"}', '["rm"]'),
        call.replace("rm", "rm "),
        call.replace("rm", "\uff52m"),
        call.replace("rm", r"rm\u0000"),
        call.replace("call", "call "),
        call.replace('"tools/call"', '["tools/call"]'),
        "",
    ]:
        assert post(body) == 400, body
    assert post(gzip.compress(call.encode()), content_encoding="gzip") == 400
    assert post(call.replace("rm", "+AHI-m"), content_type="application/json; charset=utf-7") == 400
    assert post("", "GET", upgrade="websocket", connection="upgrade") == 400
    assert not upstream.requests
    assert post(call.replace("rm", "ls"), mcp_name="rm") == 200
    assert upstream.requests[0]["headers"]["mcp-name"] == "ls"


RELUCTANT_SERVER = """
    import os
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if b"tools/call" in self.rfile.read(int(self.headers["content-length"])):
                effect("began")
                time.sleep(60)
            self.send_response(202 if os.path.exists({!r}) else 500)
            self.end_headers()

    ThreadingHTTPServer({!r}, Handler).serve_forever()
"""


def test_a_call_is_draining_until_its_server_takes_the_cancellation(
    operator, gateway, processes, key
):
    (host, port), willing = (address := free_address()), processes.folder / "willing"
    processes.python(RELUCTANT_SERVER.format(str(willing), address))
    eventually(lambda: accepts(address))
    url = gateway("--upstream", f"http://{host}:{port}").url
    call = {"id": 1, "method": "tools/call", "params": {"name": "slow"}}
    headers = {"x-api-key": key, "mcp-session-id": "a"}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx2.post, f"{url}/mcp", json=call, headers=headers, timeout=60)
        eventually(processes.effects.lines)
        epoch = operator.stop("tools/slow", timeout=0)["epoch"]
        assert reply.result().status_code == 403
    eventually(lambda: "has yet to cancel" in str(operator.verdict(epoch)["unconfirmed"]))
    assert operator.verdict(epoch)["state"] == "fenced"
    willing.touch()
    eventually(lambda: operator.verdict(epoch)["state"] == "stopped")
