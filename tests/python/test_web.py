"""`killcord.web`, under real servers."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest
from support import LEASE, ROOT, accepts, eventually, free_address, killcord_command, shell_loop

import killcord
from killcord.web import Response, WSGIMiddleware, send_tickets

COMMON = f"""
    import subprocess
    from killcord.web import ASGIMiddleware, WSGIMiddleware
    guard = killcord.connect("prod/web", watch=["tenants", "tools"], lease={LEASE}, wait=False)
    options = dict(guard=guard, scope=lambda it: "tenants/" + it.headers["X-Tenant"])

    def loop(tenant):
        while True:
            killcord.current().check()
            effect(tenant)
            time.sleep(0.02)

    @killcord.guarded("tools/email")
    def email():
        effect("email")
"""
ASGI = """
    import asyncio, fastapi
    app = fastapi.FastAPI()
    app.add_middleware(ASGIMiddleware, **options)
    app.get("/health")(lambda: os.getpid())
    app.get("/once")(lambda: effect("once"))
    app.get("/tool")(lambda: email())
    app.get("/loop")(lambda: loop("loop"))

    @app.get("/later")
    def later(tasks: fastapi.BackgroundTasks):
        tasks.add_task(loop, "later")

    @app.get("/stream")
    def stream(child: str = ""):
        async def chunks():
            subprocess.Popen(child, shell=True)
            while True:
                effect("stream")
                yield "x"
                await asyncio.sleep(0.02)
        return fastapi.responses.StreamingResponse(chunks())

    @app.websocket("/socket")
    async def talk(socket: fastapi.WebSocket):
        await socket.accept()
        await socket.receive_text()
"""
WSGI = """
    import flask
    app = flask.Flask("app")
    app.wsgi_app = WSGIMiddleware(app.wsgi_app, **options)
    app.add_url_rule("/health", "health", lambda: str(os.getpid()))
    app.add_url_rule("/once", "once", lambda: effect("once") or "")
    app.add_url_rule("/tool", "tool", lambda: email() or "")
    app.add_url_rule("/loop", "loop", lambda: loop("loop"))

    @app.get("/later")
    def later():
        response = flask.Response("")
        response.call_on_close(lambda: loop("later"))
        return response

    @app.get("/stream")
    def stream():
        @flask.stream_with_context
        def chunks():
            subprocess.Popen(flask.request.args.get("child", ""), shell=True)
            while True:
                effect("stream")
                yield "x"
                time.sleep(0.02)
        return flask.Response(chunks())
"""
SERVERS = {
    "uvicorn": (ASGI, "uvicorn app:app --host {host} --port {port}"),
    "sync": (WSGI, "gunicorn app:app -b {host}:{port}"),
    "gthread": (WSGI, "gunicorn app:app -b {host}:{port} --threads 4"),
    "preload": (WSGI, "gunicorn app:app -b {host}:{port} --threads 4 --preload"),
}


class Server:
    def __init__(self, processes, kind, url):
        application, command = SERVERS[kind]
        processes.write("app.py", COMMON + application)
        host, port = self.address = free_address()
        words = command.format(host=host, port=port).split()
        env = {**os.environ, "KILLCORD_URL": url, "HOME": str(processes.folder)}
        self.process = processes.start(sys.executable, "-m", *words, env=env)
        self.effects = processes.effects
        eventually(lambda: accepts(self.address))

    def get(self, path, tenant="a"):
        url = "http://{}:{}".format(*self.address) + path
        return httpx.get(url, headers={"x-tenant": tenant}, timeout=45)

    def await_work(self):
        eventually(lambda: self.get("/once").status_code == 200)

    def abandon(self, path):
        with socket.create_connection(self.address) as caller:
            caller.sendall(f"GET {path} HTTP/1.1\r\nHost: h\r\nX-Tenant: a\r\n\r\n".encode())


@pytest.fixture(params=SERVERS)
def server(request, processes, cable):
    server = Server(processes, request.param, cable.url)
    server.await_work()
    return server


def test_a_stop_ends_one_tenants_requests_streams_and_later_work_and_no_worker(server, operator):
    pid = server.get("/health").text
    with concurrent.futures.ThreadPoolExecutor() as callers:
        for path in "loop", "stream", "later":
            call = callers.submit(server.get, f"/{path}")
            eventually(lambda: path in server.effects.lines())  # noqa: B023
            assert operator.stop("tenants/a")["state"] == "stopped"
            server.effects.assert_still()
            if path == "stream":
                assert isinstance(call.exception(), httpx.TransportError)
            else:
                assert call.result().status_code == {"loop": 403, "later": 200}[path]
            assert [server.get("/once", it).status_code for it in ("a", "b", "")] == [403, 200, 400]
            operator.resume("tenants/a")
            server.await_work()
    assert server.get("/health").text == pid
    server.process.terminate()
    server.process.wait()
    assert operator.status()["workers"] == []


def test_a_child_of_a_stream_whose_caller_has_left_is_still_ended(server, operator):
    url, child = "http://{}:{}/stream".format(*server.address), shell_loop(server.effects)
    with httpx.stream("GET", url, params={"child": child}, headers={"x-tenant": "a"}) as response:
        next(response.iter_raw())

    def only_the_child_goes_on():
        before = len(server.effects.lines())
        time.sleep(0.5)
        since = server.effects.lines()[before:]
        return since and "stream" not in since

    eventually(only_the_child_goes_on)
    assert operator.stop("tenants/a")["state"] == "stopped"
    server.effects.assert_still()


@pytest.mark.parametrize("hold", ["outage", "pause of a tool"])
def test_requests_abandoned_in_a_hold_never_run_and_health_answers(server, operator, cable, hold):
    path = "/once" if hold == "outage" else "/tool"
    cable.cut() if hold == "outage" else operator.pause("tools/email")
    eventually(lambda: server.get(path).status_code == 503)
    before = server.effects.lines()
    for _ in range(90):
        server.abandon(path)
    assert server.get("/health").status_code == 200
    assert server.get(path).headers["retry-after"] == "2"
    time.sleep(0.5)
    cable.mend() if hold == "outage" else operator.resume("tools/email")
    eventually(lambda: server.get(path).status_code == 200)
    assert len(server.effects.lines()) == len(before) + 1


@pytest.mark.parametrize("kind", ["uvicorn", "gthread"])
def test_a_short_hold_is_waited_out_unless_the_caller_has_left(
    processes, operator, cable, kind, monkeypatch
):
    monkeypatch.setitem(globals(), "COMMON", COMMON.replace("dict(guard", "dict(wait=40, guard"))
    server = Server(processes, kind, cable.url)
    server.await_work()
    operator.pause("tenants/a")
    server.abandon("/tool")
    with concurrent.futures.ThreadPoolExecutor() as callers:
        call = callers.submit(server.get, "/once")
        server.effects.assert_still()
        operator.resume("tenants/a")
        assert call.result().status_code == 200
    server.effects.assert_still()
    assert "email" not in server.effects.lines()


@pytest.mark.parametrize("kind", ["uvicorn", "sync", "preload"])
def test_a_server_starts_and_restarts_its_worker_in_an_outage(processes, cable, kind):
    cable.cut()
    server = Server(processes, kind, cable.url)
    if kind != "uvicorn":
        os.kill(pid := int(server.get("/health").text), signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert [server.get(path).status_code for path in ("/health", "/once")] == [200, 503]
    cable.mend()
    server.await_work()


def test_a_request_whose_body_is_dropped_unclosed_is_over(guard, operator):
    """Flask's development server does that when its caller resets the connection."""
    steps = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            yield from [b"first", b"second"]
        finally:
            steps.append("cleaned up")

    body = WSGIMiddleware(app, guard)({"REQUEST_METHOD": "GET"}, lambda *head: steps.append)
    assert next(iter(body)) == b"first"
    epoch = operator.stop("prod", timeout=0)["epoch"]
    eventually(lambda: operator.verdict(epoch)["state"] == "fenced")
    del body
    assert steps == ["cleaned up"]
    assert operator.verdict(epoch, wait=20)["state"] == "stopped"


def test_a_stop_closes_a_websocket(processes, operator, cable):
    from websockets import ConnectionClosedError
    from websockets.sync.client import connect

    server = Server(processes, "uvicorn", cable.url)
    server.await_work()
    url = "ws://{}:{}/socket".format(*server.address)
    with connect(url, additional_headers={"x-tenant": "a"}) as caller:
        assert operator.stop("tenants/a")["state"] == "stopped"
        with pytest.raises(ConnectionClosedError, match="1008"):
            caller.recv()


def test_a_refusal_can_be_customised_and_no_grant_stays_on_the_thread(guard, operator):
    def application(environ, start_response):
        start_response("200 OK", [])
        yield killcord.current().ticket.encode()

    def refuse(refused):
        return Response(451, {}, refused.reason.encode())

    client = httpx.Client(
        transport=httpx.WSGITransport(WSGIMiddleware(application, guard, refuse=refuse))
    )
    assert client.get("http://h/").text.startswith("kc1.")
    with pytest.raises(killcord.Error):
        killcord.current()
    operator.stop("prod", reason="why")
    reply = client.get("http://h/")
    assert (reply.status_code, reply.text) == (451, "why")


def test_tickets_go_only_to_the_gateway_even_through_a_redirect(guard):
    seen = []

    def upstream(request):
        seen.append((request.url.host, request.headers.get("killcord-ticket")))
        away = {"location": "http://other/"}
        return (
            httpx.Response(307, headers=away)
            if request.url.host == "gateway"
            else httpx.Response(200)
        )

    client = httpx.Client(transport=httpx.MockTransport(upstream), follow_redirects=True)
    with send_tickets(client, "HTTP://Gateway:80/v1"), guard.grant() as grant:
        client.get("http://gateway/x")
    assert seen == [("gateway", grant.ticket), ("other", None)]


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
def test_a_vendors_client_sends_the_ticket_of_each_calls_own_grant(guard, vendor):
    import anthropic
    import httpx2
    import openai

    seen = []

    def gateway(request):
        seen.append(request.headers.get("killcord-ticket"))
        return httpx2.Response(200, json={"data": []})

    kind = {"openai": openai.OpenAI, "anthropic": anthropic.Anthropic}[vendor]
    http = httpx2.Client(transport=httpx2.MockTransport(gateway))
    client = send_tickets(kind(base_url="http://gateway/v1", api_key="k", http_client=http))
    grants = [guard.grant().derive(f"jobs/{job}") for job in "ab"]
    for grant in [*grants, contextlib.nullcontext()]:
        with grant:
            client.models.list()
    assert seen == [grants[0].ticket, grants[1].ticket, None]


def test_the_example_service_stops_one_tenant(processes, operator, model):
    host, port = address = free_address()
    upstream = model.url.removesuffix("/v1")
    gateway = processes.start(
        os.path.join(os.path.dirname(sys.executable), "killcord"),
        *f"gateway --listen 127.0.0.1:0 --upstream {upstream}".split(),
        stdout=subprocess.PIPE,
    )
    token = killcord_command("token", "create", "a", "--role", "agent", "--scope", "prod/assistant")
    env = {"GATEWAY_URL": gateway.stdout.readline().split()[-1] + "/v1", "AGENT_TOKEN": token}
    with processes.effects.path.open("a") as emails:
        processes.start(
            sys.executable,
            *f"-m uvicorn app:app --no-access-log --host {host} --port {port} --app-dir".split(),
            ROOT / "examples/service",
            env={**os.environ, **env},
            stdout=emails,
        )
    eventually(lambda: accepts(address))

    def call(method, path, tenant):
        return httpx.request(
            method, f"http://{host}:{port}{path}", headers={"x-tenant": tenant}, timeout=45
        )

    def sent_by(tenant):
        return sum(line.startswith(tenant) for line in processes.effects.lines())

    eventually(lambda: call("GET", "/ask?question=hi", "acme").text == "done")
    assert [call("POST", "/campaigns", it).status_code for it in ("acme", "globex")] == [202, 202]
    eventually(lambda: sent_by("acme"))
    verdict = operator.stop("tenants/acme")
    assert (verdict["state"], verdict["counts"]["stopped"]) == ("stopped", 2)
    acme, globex = sent_by("acme"), sent_by("globex")
    eventually(lambda: sent_by("globex") > globex + 3)
    assert (sent_by("acme"), call("GET", "/ask?question=hi", "acme").status_code) == (acme, 403)
