import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from support import killcord_command


@pytest.fixture
def verify(tmp_path):
    def verify(document, *flags, status=0):
        text = document if isinstance(document, str) else json.dumps(document)
        (tmp_path / "signed.json").write_bytes(text.encode())
        return killcord_command("verify", tmp_path / "signed.json", *flags, status=status)

    return verify


def forgeries(value):
    """Every document that differs from this one in one value, field or item."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            shorter = copy.copy(value)
            del shorter[key]
            yield shorter
            for forged in forgeries(value[key]):
                changed = copy.copy(value)
                changed[key] = forged
                yield changed
        yield {**value, "added": 1} if isinstance(value, dict) else value + (value[:1] or [1])
    elif isinstance(value, str):
        yield value[:-1] + ("1" if value.endswith("0") else "0")
    else:
        yield not value if isinstance(value, bool) else (value or 0) + 1


@pytest.fixture
def epoch(operator, worker, cable):
    worker("reached", "prod/a")
    worker("cut-off", "prod/b", cable.url)
    cable.cut()
    return operator.stop("prod", reason="zu spät\x1b[2J")["epoch"]


def test_a_receipt_gives_an_account(epoch, verify):
    text = killcord_command("receipt", "--epoch", epoch)
    assert all(part in text for part in ["zu spät", "cut-off", "fenced", "not reached"])
    assert "\x1b" not in text
    receipt = json.loads(killcord_command("receipt", "--epoch", epoch, "--json"))
    record = json.loads(killcord_command("log", "--json"))["records"][0]
    assert (receipt["hash"], receipt["previous"]) == (record["hash"], record["previous"])
    assert [worker["name"] for worker in receipt["unconfirmed"]] == ["cut-off"]

    signer = json.loads(killcord_command("status", "--json"))["signer"]
    assert signer in verify(receipt, "--key", f" {signer.upper()} ")
    assert "not the key required" in verify(receipt, "--key", "0" * 64, status=1)
    assert "--json" in verify(text, status=1)


@pytest.mark.parametrize("command", ["receipt", "log"])
def test_any_change_fails_and_no_reformatting_does(epoch, verify, command):
    flags = ["--epoch", epoch] if command == "receipt" else []
    text = killcord_command(command, *flags, "--json")
    signed = json.loads(text)
    verify("\ufeff" + json.dumps(signed, indent=3, sort_keys=True).replace("\n", "\r\n"))
    verify(json.loads(text, parse_int=float))
    for forged in forgeries(signed):
        verify(forged, status=1)
    # Readers differ on which of two fields with one name counts.
    verify(text.replace('"state":', '"state":"stopped","state":', 1), status=1)


def test_a_log_of_several_pages_verifies_only_whole(operator, verify):
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda job: operator.stop(f"jobs/{job}"), range(1100)))
    log = json.loads(killcord_command("log", "--json", "--limit", 5000))
    assert f"{len(log['records'])} records" in verify(log) and len(log["records"]) > 1100
    for forged in log["records"][1:], log["records"][:1000], log["records"][::-1]:
        verify({**log, "records": forged}, status=1)
    assert "only as far as" in verify(killcord_command("log", "--json", "--limit", 5))


def test_pages_of_different_listings_do_not_make_a_whole_log(operator, verify, token):
    for job in range(3):
        operator.stop(f"jobs/{job}")

    def page(query, secret=os.environ["KILLCORD_TOKEN"]):
        url = f"{os.environ['KILLCORD_URL']}/v1/log?{query}"
        return httpx2.get(url, headers={"authorization": f"Bearer {secret}"}).json()

    def joined(rest):
        return {**rest, **{part: first[part] + rest[part] for part in ("records", "seals")}}

    narrow = token("viewer", "--scope", "other")
    first = page("limit=1")
    cursor = f"cursor={first['cursor']}"
    verify(joined(page(cursor)))
    for rest in page(f"{cursor}&since=1ms"), page(f"{cursor}&after=999"), page(cursor, narrow):
        verify(joined(rest), status=1)
    assert "a token limited to other" in verify(page("", narrow))
