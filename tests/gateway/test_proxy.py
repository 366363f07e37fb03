import os
import queue
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import pytest
from mock_upstream import END, REAL_KEY
from support import LEASE, eventually, killcord_command


def client(url, key):
    return httpx2.Client(base_url=url, headers={"x-api-key": key}, timeout=30)


@pytest.fixture
def agent(url, key):
    with client(url, key) as agent:
        yield agent


def raw(url, request):
    caller = socket.create_connection((urlsplit(url).hostname, urlsplit(url).port))
    caller.sendall(request.encode())
    return caller


class Download:
    """Reads a response on a thread of its own."""

    def __init__(self, agent, path):
        self.bytes, self.outcome = b"", queue.Queue()
        self.response = agent.send(agent.build_request("GET", path), stream=True)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        try:
            for chunk in self.response.iter_raw():
                self.bytes += chunk
            self.outcome.put("whole")
        except httpx2.TransportError:
            self.outcome.put("cut")


def test_bodies_pass_byte_for_byte_on_one_connection_and_neither_key_crosses(
    agent, upstream, key, processes
):
    body = os.urandom(30 << 20)
    assert agent.post("/echo?a=%2F", content=body, headers={"x-copy": key}).content == body
    assert agent.get("/moved").headers["location"] == "/elsewhere"
    leak = agent.get("/quotes-the-key")
    assert REAL_KEY not in leak.text + str(leak.headers)
    assert [request["path"] for request in upstream.requests] == [
        "/echo?a=%2F",
        "/moved",
        "/quotes-the-key",
    ]
    assert len({request["port"] for request in upstream.requests[1:]}) == 1
    assert key not in str(upstream.requests[0]["headers"])
    for refused in agent.get(f"/echo?q={key}"), agent.request("TRACE", "/"):
        assert refused.status_code == 400
    log = eventually(
        lambda: (text := (processes.folder / "log").read_text()).count("refused") == 2 and text
    )
    assert key not in log and REAL_KEY not in log


def test_only_an_agents_token_is_a_key(url, upstream):
    for key in "", "guess", os.environ["KILLCORD_TOKEN"]:
        assert client(url, key).get("/echo").status_code == 401
    assert not upstream.requests
    assert (
        httpx2.get(f"{url}/readyz").status_code == httpx2.get(f"{url}/healthz").status_code == 200
    )


def test_a_request_goes_only_to_its_routes_upstream(gateway, upstream, key):
    url = gateway(
        routes=f"""
        [[route]]
        path = "/a/"
        upstream = "{upstream.url}/base/"
        key_env = "REAL_KEY"
        key_header = "Api-Key"
    """
    ).url
    for target, status in [
        ("http://127.0.0.1:1/a/x", 200),
        ("/a//127.0.0.1:1/", 200),
        ("/a/../x", 400),
        ("/a/%2E%2e%2fx", 400),
        ("/ab", 404),
    ]:
        with raw(
            url, f"GET {target} HTTP/1.1\r\nHost: 127.0.0.1:1\r\nx-api-key: {key}\r\n\r\n"
        ) as caller:
            assert int(caller.recv(100).split()[1]) == status
    assert [request["path"] for request in upstream.requests] == ["/base/x", "/base//127.0.0.1:1/"]
    headers = upstream.requests[0]["headers"]
    assert (f"http://{headers['host']}", headers["api-key"], headers["x-api-key"]) == (
        upstream.url,
        REAL_KEY,
        None,
    )


def test_headers_add_scopes_and_take_none_away(operator, agent, upstream):
    ticket = killcord_command("ticket", "--scope", "jobs/1")

    def status(**headers):
        return agent.get(
            "/echo", headers={f"killcord-{name}": value for name, value in headers.items()}
        ).status_code

    assert status(ticket=ticket, scope="Customers/7") == 200
    assert "killcord" not in str(upstream.requests[0]["headers"]).lower()
    # The last stop is confirmed only once the gateway has heard the resume before it.
    operator.stop("jobs"), operator.resume("jobs"), operator.stop("customers/7")
    assert [
        status(),
        status(scope="customers/8"),
        status(scope="customers/8, customers/7"),
        status(ticket=ticket),
    ] == [200, 200, 403, 403]
    assert [status(scope="prod/b"), status(scope="customers/"), status(ticket="kc1.x")] == [
        403,
        400,
        400,
    ]
    operator.stop("prod/a")
    assert status(ticket=killcord_command("ticket", "--scope", "free")) == 403


@pytest.mark.parametrize("how", ["stop", "revoke"])
def test_ending_one_agent_cuts_its_streams_and_no_others(operator, url, agent, upstream, how):
    other = client(
        url, killcord_command("token", "create", "b", "--role", "agent", "--scope", "prod/b")
    )
    doomed, spared = (
        [Download(agent, "/events"), Download(agent, "/chunks")],
        Download(other, "/events"),
    )
    if how == "stop":
        assert operator.stop("prod/a")["state"] == "stopped"
    else:
        assert "1 of 1 worker confirmed" in killcord_command("token", "revoke", "a")
    eventually(lambda: len(upstream.closed) == 2)
    assert [download.outcome.get() for download in doomed] == ["cut", "cut"]
    assert agent.get("/echo").status_code == (403 if how == "stop" else 401)
    upstream.send(b"data: 1\n\n", END)
    assert (spared.outcome.get(), spared.bytes) == ("whole", b"data: 1\n\n")


def test_a_revocation_names_a_gateway_that_cannot_be_reached(agent, cable):
    cable.cut()
    assert "lapsed  gateway0" in killcord_command("token", "revoke", "a", status=3)
    assert agent.get("/echo").status_code == 503


def test_an_old_secret_works_until_its_overlap_ends(url, agent):
    new = client(url, killcord_command("token", "rotate", "a", "--overlap", "3s"))
    assert agent.get("/echo").status_code == new.get("/echo").status_code == 200
    eventually(lambda: agent.get("/echo").status_code == 401)
    assert new.get("/echo").status_code == 200


@pytest.mark.parametrize("hold", ["pause", "lapse"])
def test_a_hold_passes_only_clean_up_calls_and_streams_finish_afterwards(
    operator, url, agent, upstream, cable, hold
):
    download, parts = Download(agent, "/events"), queue.Queue()
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(agent.post, "/echo", content=iter(parts.get, None))
        parts.put(b"up"), upstream.send(b"data: 1\n\n")
        eventually(lambda: download.bytes and upstream.uploaded)
        if hold == "pause":
            assert operator.pause("prod")["state"] == "stopped"
        else:
            cable.cut()
            time.sleep(LEASE)
            assert httpx2.get(f"{url}/readyz").status_code == 503
        parts.put(b"load"), parts.put(None), upstream.send(b"data: 2\n\n", END)
        refused = agent.get("/echo")
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        assert agent.post("/v1/batches/b_1/cancel").status_code == 200
        assert (download.bytes, upstream.uploaded, len(upstream.requests)) == (
            b"data: 1\n\n",
            b"up",
            3,
        )
        cable.mend(), operator.resume("prod")
        assert upload.result().content == b"upload"
    assert (download.outcome.get(), download.bytes) == ("whole", b"data: 1\n\ndata: 2\n\n")


def test_nothing_else_passes_for_a_clean_up_call(operator, agent, upstream):
    operator.stop("prod")
    for path in (
        "/v1/batches/x%2Fy/cancel",
        "/v1/batches/x/cancel?_method=PUT",
        "/v1/batches/x/y/cancel",
        "/v1/batches/x;y/cancel",
    ):
        assert agent.post(path).status_code == 403
    assert agent.get("/v1/batches/x/cancel").status_code == 403
    assert (
        agent.post("/v1/batches/x/cancel", headers={"x-http-method-override": "PUT"}).status_code
        == 200
    )
    assert ["PUT" in str(request["headers"]) for request in upstream.requests] == [False]


def test_a_route_may_cut_when_held_and_show_the_reason(operator, gateway, upstream, key):
    url = gateway(
        routes=f'[[route]]\nupstream = "{upstream.url}"\ncut_when_held = true\nshow_reason = true'
    ).url
    download = Download(client(url, key), "/events")
    assert operator.pause("prod", reason="lunch")["state"] == "stopped"
    assert (download.outcome.get(), b"lunch" in download.bytes) == ("cut", True)


def test_a_caller_that_has_stalled_cannot_delay_the_verdict(operator, url, key, upstream):
    head = f"HTTP/1.1\r\nHost: x\r\nx-api-key: {key}\r\n"
    with (
        raw(url, f"GET /flood {head}\r\n"),
        raw(url, f"POST /upload {head}transfer-encoding: chunked\r\n\r\n2\r\nup\r\n"),
    ):
        eventually(lambda: upstream.uploaded)
        time.sleep(0.5)
        assert operator.pause("prod")["state"] == operator.stop("prod")["state"] == "stopped"
        eventually(lambda: sorted(upstream.closed) == ["/flood", "/upload"])


def test_an_upstream_that_is_down_or_slow(gateway, upstream, key):
    agent = client(
        gateway(
            routes=f"""
        [[route]]
        path = "/down"
        upstream = "http://127.0.0.1:1"
        [[route]]
        upstream = "{upstream.url}"
        timeout = "200ms"
    """
        ).url,
        key,
    )
    assert [
        agent.get("/down").status_code,
        agent.post("/messages", json={"stream": False}).status_code,
    ] == [502, 504]
    eventually(lambda: upstream.closed)


def test_http2_and_tls_on_both_sides(operator, gateway, processes, upstream, key, tls):
    certificate, flags = tls[0], ("--tls-cert", tls[0], "--tls-key", tls[1])
    # A second gateway is the upstream that speaks HTTP/2.
    far = gateway("--upstream", upstream.url, *flags)
    far_key = killcord_command("token", "create", "far", "--role", "agent", "--scope", "far")
    near = gateway(
        *flags,
        routes=f"""
        [[route]]
        upstream = "{far.url}"
        http2 = true
        ca_file = "{certificate}"
        key_env = "FAR"
        """,
        FAR=far_key,
    )
    curl = processes.start(
        "curl",
        "-sNi",
        "--cacert",
        certificate,
        "-H",
        f"x-api-key: {key}",
        f"{near.url}/events",
        stdout=subprocess.PIPE,
    )
    upstream.send(b"data: 1\n\n")
    assert curl.stdout.readline().startswith("HTTP/2 200")
    eventually(lambda: curl.stdout.readline() == "data: 1\n")
    assert operator.stop("prod")["state"] == "stopped"
    assert ("stopped at epoch" in curl.stdout.read(), curl.wait() != 0) == (True, True)
    eventually(lambda: upstream.closed)


def test_sigterm_lets_requests_finish_and_then_says_goodbye(operator, gateway, upstream, key):
    process = gateway("--upstream", upstream.url)
    download = Download(client(process.url, key), "/events")
    process.terminate()
    time.sleep(0.5)
    upstream.send(b"data: 1\n\n", END)
    assert (download.outcome.get(), process.wait(), operator.status()["workers"]) == (
        "whole",
        0,
        [],
    )


def test_a_gateway_knows_only_the_agents_within_its_token(gateway, upstream, key):
    narrow = killcord_command("token", "create", "narrow", "--role", "worker", "--scope", "prod")
    wider = killcord_command(
        "token", "create", "w", "--role", "agent", "--scope", "prod/w", "--scope", "test"
    )
    url = gateway("--upstream", upstream.url, KILLCORD_TOKEN=narrow).url
    assert [client(url, token).get("/echo").status_code for token in (key, wider)] == [200, 401]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('key = "sk-secret"', "unknown field `key`"),
        ('key_env = "sk-secret"', "name of the variable"),
        ('key_env = "UNSET"', "UNSET"),
        ('scope = "models/"', "empty segment"),
        ('wait = "soon"', "not a duration"),
        ('cleanup = ["/v1/x"]', "not a call"),
        ('mcp = "yes"', "expected a boolean"),
        ('[[route]]\nupstream = "http://b"', "same `path`"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, line, cause):
    (tmp_path / "g.toml").write_bytes(
        f'\ufeff[[route]]\r\nupstream = " HTTP://a "\r\n{line}\r\n'.encode()
    )
    said = killcord_command("gateway", "--config", tmp_path / "g.toml", status=1)
    assert "line 3: " in said and cause in said and "sk-secret" not in said
