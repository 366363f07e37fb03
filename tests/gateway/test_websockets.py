import contextlib
import json
import threading
import time
from types import SimpleNamespace

import openai
import pytest
from mock_upstream import REAL_KEY
from support import eventually
from websockets.exceptions import ConnectionClosed, ConnectionClosedError
from websockets.sync.client import connect
from websockets.sync.server import serve

# Both ends ask often, and allow as long for an answer as a busy machine may need.
IMPATIENT = {"ping_interval": 0.2, "ping_timeout": 3, "max_size": None}


@pytest.fixture
def echo(gateway):
    heard, sockets = [], []

    def answer(socket):
        sockets.append(socket)
        with contextlib.suppress(ConnectionClosed):
            for message in socket:
                heard.append(message), socket.send(message)
        heard.append("closed")

    def choose(_, offered):
        return offered[0] if offered else None

    with serve(answer, "127.0.0.1", 0, select_subprotocol=choose, **IMPATIENT) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        upstream = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        url = gateway("--upstream", upstream, "--upstream-key-env", "REAL_KEY").url
        yield SimpleNamespace(url=url.replace("http", "ws"), heard=heard, sockets=sockets)


def test_a_pause_holds_messages_for_longer_than_either_end_waits_for_a_pong(operator, echo, key):
    with connect(echo.url, additional_headers={"x-api-key": key}, **IMPATIENT) as caller:
        eventually(lambda: echo.sockets)
        assert operator.pause("prod")["state"] == "stopped"
        sent = ["hello", bytes(range(256)) * 8192, *map(str, range(3000))]
        echo.sockets[0].send("early")
        for message in sent:
            caller.send(message)
        with pytest.raises(TimeoutError):
            caller.recv(4.5)
        assert not echo.heard
        operator.resume("prod")
        assert [caller.recv(30) for _ in range(len(sent) + 1)] == ["early", *sent]


def test_a_stop_in_a_pause_drops_what_was_held_and_says_why(operator, echo, key):
    with connect(echo.url, additional_headers={"x-api-key": key}) as caller:
        caller.send(iter(["in ", "fragments"]))
        assert caller.recv(30) == "in fragments"
        operator.pause("prod")
        caller.send("held"), time.sleep(0.1)
        assert operator.stop("prod")["state"] == "stopped"
        with pytest.raises(ConnectionClosedError, match=r"1008.*killcord: stopped at epoch"):
            caller.recv(30)
    eventually(lambda: echo.heard == ["in fragments", "closed"])


def test_a_close_from_either_end_passes_as_it_is(echo, key):
    with connect(echo.url, additional_headers={"x-api-key": key}) as caller:
        eventually(lambda: echo.sockets)
        echo.sockets[0].close(4001, "its own reason")
        with pytest.raises(ConnectionClosedError, match=r"4001.*its own reason"):
            caller.recv(30)
    with connect(echo.url, additional_headers={"x-api-key": key}) as caller:
        pass
    assert caller.close_code == 1000


def test_a_browsers_key_is_taken_from_its_subprotocols(echo, key):
    with connect(echo.url, subprotocols=["realtime", f"openai-insecure-api-key.{key}"]) as caller:
        assert caller.subprotocol == "realtime"
        headers = eventually(lambda: echo.sockets)[0].request.headers
    assert headers["sec-websocket-protocol"] == f"realtime, openai-insecure-api-key.{REAL_KEY}"
    assert key not in str(headers)


def test_openais_realtime_client_is_told_of_a_stop(operator, echo, key):
    client = openai.OpenAI(websocket_base_url=f"{echo.url}/v1", api_key=key)
    with client.realtime.connect(model="m") as connection:
        connection.response.create()
        assert connection.recv().type == json.loads(echo.heard[0])["type"]
        assert operator.stop("prod")["state"] == "stopped"
        assert "stopped at epoch" in connection.recv().error.message
        with pytest.raises(ConnectionClosedError, match="stopped at epoch"):
            list(connection)
    assert echo.sockets[0].request.headers["authorization"] == f"Bearer {REAL_KEY}"
