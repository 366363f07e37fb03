import gzip
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from support import accepts, eventually, free_address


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
        call.replace("rm", "r  m"),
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


def test_a_tool_whose_name_has_spaces_is_called_and_stopped(operator, gateway, upstream, key):
    url = gateway("--upstream", upstream.url, "--mcp").url
    call = {"id": 1, "method": "tools/call", "params": {"name": "Send Email"}}
    assert httpx2.post(url, json=call, headers={"x-api-key": key}).status_code == 200
    assert operator.stop("tools/send%20email")["matched"]
    assert httpx2.post(url, json=call, headers={"x-api-key": key}).status_code == 403


def test_a_clean_up_line_passes_only_mcps_cancellations(operator, gateway, upstream, key):
    routes = f'[[route]]\nupstream = "{upstream.url}"\nmcp = true\ncleanup = ["POST /mcp"]'
    url = gateway(routes=routes).url
    operator.stop("prod")

    def post(path="/mcp", **message):
        headers = {"x-api-key": key, "mcp-method": "tools/call"}
        return httpx2.post(url + path, json={"jsonrpc": "2.0", **message}, headers=headers)

    for method in "tools/call", "resources/read", "tasks/result", "initialize", "Tasks/Cancel":
        assert post(id=1, method=method, params={"name": "rm"}).json()["error"]["code"] == 4030
    assert post(id=1, result={"action": "accept"}).status_code == 403
    assert post("/other", id=1, method="tasks/cancel").status_code == 403
    assert not upstream.requests
    assert post(id=1, method="tasks/cancel", params={"taskId": "t"}).status_code == 200
    assert post(method="notifications/cancelled", params={"requestId": 1}).status_code == 200
    assert [request["headers"]["mcp-method"] for request in upstream.requests] == [
        "tasks/cancel",
        "notifications/cancelled",
    ]


def test_an_older_call_that_is_not_yet_accepted_gets_its_error_on_the_stream(
    operator, gateway, upstream, key
):
    url = gateway("--upstream", upstream.url).url
    call = {"id": 7, "method": "tools/call", "params": {"name": "slow"}, "stream": False}
    with (
        ThreadPoolExecutor() as pool,
        httpx2.Client(base_url=url, headers={"x-api-key": key}, timeout=45) as http,
        http.stream("GET", "/events") as stream,
    ):
        upstream.send(b"event: endpoint\ndata: /messages\n\n")
        lines = stream.iter_lines()
        assert next(lines) == "event: endpoint"
        posted = pool.submit(http.post, "/messages", json=call)
        eventually(lambda: len(upstream.requests) == 2)
        operator.stop("prod", timeout=0)
        assert sum('"id":7' in line and "4030" in line for line in lines) == 1
        assert posted.result().status_code in (202, 403)


# It never answers a call, and answers a cancellation with the status that is in the file `status`.
UNHELPFUL_SERVER = """
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if b"tools/call" not in body:
                with open("status") as file:
                    self.send_response(int(file.read() or 500))
                self.end_headers()
                return
            effect("began")
            while b"early" in body and not os.path.exists("break"):
                time.sleep(0.02)
            if b"silent" in body:
                self.send_response(200)
                self.send_header("content-type", "text/event-stream")
                self.end_headers()
                time.sleep(600)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer({!r}, Handler).serve_forever()
"""


@pytest.fixture
def call(gateway, processes, key):
    """The tool `silent` keeps its stream open, and any other breaks its connection."""
    host, port = address = free_address()
    (processes.folder / "status").write_text("500")
    processes.python(UNHELPFUL_SERVER.format(address))
    eventually(lambda: accepts(address))
    url = gateway(routes=f'[[route]]\nupstream = "http://{host}:{port}"\ntimeout = "2s"').url

    def call(tool, headers):
        message = {"id": 1, "method": "tools/call", "params": {"name": tool}}
        headers = {"x-api-key": key, **headers}
        return httpx2.post(f"{url}/mcp", json=message, headers=headers, timeout=60)

    return call


def is_draining(operator, epoch, why):
    verdict = operator.verdict(epoch)
    assert verdict["state"] != "stopped"
    return why in str(verdict["unconfirmed"])


@pytest.mark.parametrize(("tool", "refusal", "consent"), [("silent", 404, 202), ("lost", 401, 404)])
def test_a_call_is_draining_until_its_server_takes_the_cancellation(
    operator, processes, call, tool, refusal, consent
):
    (processes.folder / "status").write_text(str(refusal))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(call, tool, {"mcp-session-id": "a"})
        eventually(processes.effects.lines if tool == "silent" else reply.done)
        epoch = operator.stop("tools", timeout=0)["epoch"]
        assert "error" in reply.result().text
    eventually(lambda: is_draining(operator, epoch, "has yet to cancel"))
    (processes.folder / "status").write_text(str(consent))
    eventually(lambda: operator.verdict(epoch)["state"] == "stopped")


def test_forgetting_a_lost_call_spares_later_stops_and_raises_no_verdict(operator, processes, call):
    with ThreadPoolExecutor() as pool:
        pool.submit(call, "early", {})
        eventually(processes.effects.lines)
        early = operator.stop("tools/early", timeout=0)["epoch"]
    (processes.folder / "break").touch()
    eventually(lambda: is_draining(operator, early, "may still be running"))
    call("late", {})
    eventually(lambda: "forgot an MCP call" in (processes.folder / "log").read_text())
    assert operator.stop("tools/late")["state"] == "stopped"
    assert is_draining(operator, early, "may still be running")


def test_the_answer_to_a_servers_question_outlasts_a_pause(operator, url, upstream, key):
    answer = {"jsonrpc": "2.0", "id": 1, "result": {"action": "accept"}}
    operator.pause("prod/a")
    with ThreadPoolExecutor() as pool:
        options = {"headers": {"x-api-key": key}, "timeout": 60}
        sent = pool.submit(httpx2.post, f"{url}/mcp", json=answer, **options)
        for _ in range(2):
            request = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
            assert httpx2.post(f"{url}/mcp", json=request, **options).status_code == 503
        assert not upstream.requests
        operator.resume("prod/a")
        assert (sent.result().status_code, len(upstream.requests)) == (200, 1)
