"""The gateway in other modes, and after it has been killed."""

import httpx
from support import eventually, killcord_command


def status(process, key):
    return httpx.get(f"{process.url}/v1/echo", headers={"x-api-key": key}).status_code


def token(mode):
    return killcord_command(
        "token", "create", "t", "--role", "worker", "--scope", "prod", "--allow", mode
    )


def test_an_observer_starts_without_a_controller_and_forwards_under_a_stop(
    gateway, model, key, cable, operator
):
    cable.cut()
    process = gateway("--mode", "observe", "--upstream", model.url, KILLCORD_TOKEN=token("observe"))
    assert httpx.get(f"{process.url}/healthz").status_code == 200
    cable.mend()
    # The mock has no such method, so this status is the upstream's own.
    eventually(lambda: status(process, key) == 501)
    assert operator.stop("prod")["observers"] == 1
    assert (status(process, key), status(process, "wrong")) == (501, 401)


def test_one_that_fails_open_forwards_through_an_outage(gateway, model, key, cable, operator):
    process = gateway(
        "--mode", "fail-open", "--upstream", model.url, KILLCORD_TOKEN=token("fail-open")
    )
    cable.cut()
    assert operator.stop("prod")["state"] == "committed"
    assert (status(process, key), httpx.get(f"{process.url}/readyz").status_code) == (501, 200)
    cable.mend()
    eventually(lambda: status(process, key) == 403)


def test_a_neighbour_speaks_for_a_killed_gateway_unless_it_had_an_mcp_call_open(
    gateway, model, key, guard, operator
):
    idle, busy = (gateway("--mcp", "--upstream", model.url) for _ in range(2))
    model.may_answer.clear()
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "slow"}}
    with httpx.Client(headers={"x-api-key": key}, timeout=0.5) as caller:
        try:
            caller.post(f"{busy.url}/mcp", json=call)
        except httpx.TimeoutException:
            eventually(lambda: model.requests)
    for process in idle, busy:
        process.kill()
    assert [it["name"] for it in operator.stop("prod")["unconfirmed"]] == ["gateway1"]
