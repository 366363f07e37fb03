"""The gateway's access log and metrics, and its requests in `top`."""

import json
import subprocess

import httpx
from mock_upstream import REAL_KEY
from support import eventually, free_address, killcord_command


def test_each_request_is_logged_and_counted_with_how_it_ended(
    gateway, upstream, key, operator, processes
):
    port = "{}:{}".format(*free_address())
    routes = f"""
        [[route]]
        upstream = "{upstream.url}/secret-hook"
        key_env = "REAL_KEY"
        scope = "models/mock"
        caller_scopes = ["customers"]
    """
    url = gateway("--access-log", "--metrics-listen", port, routes=routes).url
    headers = {"x-api-key": key, "killcord-scope": "customers/7"}
    with httpx.Client(base_url=url, headers=headers) as caller:
        # The gateway's own port still forwards this path.
        assert caller.get("/metrics").status_code == 200 and upstream.requests
        caller.get(f"/{key}", headers={"x-api-key": "wrong"})
        with caller.stream("GET", "/events"):
            stop = operator.stop("customers/7")["epoch"]
        caller.get("/echo")

    def logged():
        lines = (processes.folder / "log").read_text().splitlines()
        return [it for it in map(json.loads, lines) if it.get("event") == "access"]

    eventually(lambda: len(logged()) == 4)
    told = [(it.get("agent"), it["status"], it["outcome"], it.get("hold_epoch")) for it in logged()]
    assert sorted(told, key=lambda it: it[1]) == [
        ("a", 200, "carried", None),
        ("a", 200, "stopped", stop),
        (None, 401, "unauthorized", None),
        ("a", 403, "stopped", stop),
    ]
    for line in filter(lambda it: "agent" in it, logged()):
        assert sorted(line["scopes"].split(", ")) == ["customers/7", "models/mock", "prod/a"]
        assert line.get("grant_epoch", 0) < stop
    assert not any(it in (processes.folder / "log").read_text() for it in (key, REAL_KEY, "hook"))

    metrics = httpx.get(f"http://{port}/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    assert 'killcord_gateway_requests_total{outcome="stopped",route="/"} 2' in metrics
    assert "killcord_gateway_open_requests 0" in metrics

    def counts():
        total = json.loads(killcord_command("top", "customers/7", "--json"))["total"]
        return total["actions"], total["refused"], total["cut"]

    eventually(lambda: counts() == (2, 1, 1))
