"""The way to an upstream: its key, a proxy in between, and its redirects."""

import contextlib
import socket
import ssl
import subprocess
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer

import httpx2
import pytest
from mock_upstream import REAL_KEY, Upstream
from support import eventually, killcord_command


def test_a_keys_file_is_read_again_and_a_bad_one_changes_nothing(gateway, upstream, key, processes):
    file, log = processes.folder / "key", processes.folder / "log"
    file.write_text(f"\ufeff{REAL_KEY}\r\n")
    url = gateway("--upstream", upstream.url, "--upstream-key-file", "key").url

    def sent():
        reply = httpx2.get(f"{url}/quotes-the-key", headers={"x-api-key": key})
        assert REAL_KEY not in reply.text + str(reply.headers)
        return upstream.requests[-1]["headers"]["x-api-key"]

    assert sent() == REAL_KEY
    file.write_text("")
    eventually(lambda: "the last key is kept" in log.read_text())
    assert sent() == REAL_KEY
    file.write_text('"sk-the-next-key"')
    eventually(lambda: sent() == '"sk-the-next-key"')
    eventually(lambda: "has quotes around it" in log.read_text())
    assert "sk-the" not in log.read_text()


class Connect(StreamRequestHandler):
    """A proxy that takes every caller to the same place."""

    def handle(self):
        self.server.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(self.server.target) as far:
            threading.Thread(target=pump, args=(far, self.connection), daemon=True).start()
            pump(self.connection, far)


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def test_https_goes_through_the_proxy_unless_it_is_exempt(operator, gateway, key, tls, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*tls)
    with Upstream(context) as upstream, ThreadingTCPServer(("127.0.0.1", 0), Connect) as proxy:
        proxy.asked, proxy.target, proxy.daemon_threads = [], upstream.server_address, True
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        routes = f'[[route]]\nupstream = "{upstream.url}"\nca_file = "{tls[0]}"'
        named = f" http://me:pw@127.0.0.1:{proxy.server_address[1]} "
        for exempt, through in ("example.com, 127.0.0.0/8", 0), ("example.com", 1):
            url = gateway(routes=routes, https_proxy=named, NO_PROXY=exempt).url
            assert httpx2.get(url, headers={"x-api-key": key}).status_code == 200
            assert len(proxy.asked) == through
        assert proxy.asked[0].startswith(f"CONNECT 127.0.0.1:{upstream.server_port} ")
        assert "Basic bWU6cHc=" in proxy.asked[0]
        with httpx2.stream("GET", f"{url}/events", headers={"x-api-key": key}):
            assert operator.stop("prod")["state"] == "stopped"
            eventually(lambda: upstream.closed)
        proxy.shutdown()
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:pw@127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "")
    refusal = killcord_command("gateway", "--upstream", upstream.url, status=2)
    assert "HTTPS_PROXY is not a URL such as" in refusal and "pw" not in refusal


def test_a_redirect_to_the_upstream_stays_behind_the_gateway(gateway, upstream, key, processes):
    routes = f"""
        [[route]]
        upstream = "{upstream.url}/api"
        [[route]]
        path = "/one"
        upstream = "{upstream.url}/api"
    """
    url, own = gateway(routes=routes).url, upstream.url

    def redirected(path, to):
        reply = httpx2.get(url + path, headers={"x-api-key": key, "redirect-to": to})
        return reply.headers.get("location", reply.status_code)

    for path, to, expected in [
        ("/one", f"{own}/api/", "/one/"),
        ("/one/x", "/api/y?a=1", "/one/y?a=1"),
        ("/x", f"{own.replace('http', 'https')}/api/x/", "/x/"),
        ("/x", "y", "y"),
        ("/x", "/apiary", "/apiary"),
        ("/x", f"{own}/api//example.com", f"{own}/api//example.com"),
        ("/x", "http://127.0.0.2/api/x", "http://127.0.0.2/api/x"),
        ("/", f"{own}/api/", 502),
    ]:
        assert redirected(path, to) == expected, to
    eventually(lambda: "add or remove the slash" in (processes.folder / "log").read_text())


def test_a_comment_passes_before_any_empty_line(url, upstream, key):
    with httpx2.stream("GET", f"{url}/events", headers={"x-api-key": key}, timeout=30) as reply:
        upstream.send(b": ping\ndata: hal")
        assert next(reply.iter_raw()) == b": ping\n"


@pytest.mark.parametrize("version", ["--http2-prior-knowledge", "--http1.1"])
def test_split_cookies_are_joined(url, upstream, key, version):
    headers = [f"-Hx-api-key: {key}", "-Hcookie: a=1", "-Hcookie: b=2"]
    subprocess.run(["curl", "--silent", "--fail", version, *headers, url], check=True)
    assert upstream.requests[0]["headers"].get_all("cookie") == ["a=1; b=2"]
