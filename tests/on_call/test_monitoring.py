import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from support import KILLCORD, ROOT, accepts, eventually, free_address, killcord_command


def call(url, body=None, token=None):
    headers = {
        "authorization": f"Bearer {token or os.environ['KILLCORD_TOKEN']}",
        "content-type": "application/json",
    }
    url = url if "://" in url else os.environ["KILLCORD_URL"] + url
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.read().decode()


def samples(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def test_alertmanager_stops_a_scope_once_and_resumes_nothing(operator, processes, worker, token):
    stopped, paused, spared = (worker(name, f"prod/{name}") for name in "abc")
    webhook = {
        "url": os.environ["KILLCORD_URL"] + "/v1/alerts",
        "http_config": {"authorization": {"credentials": token("stopper")}},
    }
    timing = {"group_wait": "0s", "group_interval": "100ms", "repeat_interval": "100ms"}
    config = {
        "route": {"receiver": "killcord", **timing},
        "receivers": [{"name": "killcord", "webhook_configs": [webhook]}],
    }
    (processes.folder / "config.yml").write_text(json.dumps(config))
    address = free_address()
    listen = "{}:{}".format(*address)
    processes.start(
        "prometheus-alertmanager",
        "--config.file=config.yml",
        "--storage.path=alerts",
        "--cluster.listen-address=",
        f"--web.listen-address={listen}",
    )
    eventually(lambda: accepts(address))

    def fire(**times):
        labels = [
            {"killcord_scope": "Prod/A"},
            {"killcord_scope": "prod/b", "killcord_action": "pause"},
            {"killcord_scope": ""},
            {},
        ]
        alerts = [{"labels": {"alertname": "Spend", **own}, **times} for own in labels]
        assert call(f"http://{listen}/api/v2/alerts", alerts) == ""

    def await_deliveries(count):
        name = 'alertmanager_notifications_total{integration="webhook"}'
        before = samples(call(f"http://{listen}/metrics"))[name]
        eventually(lambda: samples(call(f"http://{listen}/metrics"))[name] >= before + count)

    def in_force():
        return sorted(
            (stop["scope"], stop["kind"], stop["state"]) for stop in operator.status()["stops"]
        )

    fire(startsAt="2020-01-01T00:00:00Z")
    await_deliveries(5)
    eventually(
        lambda: in_force() == [("prod/a", "stop", "stopped"), ("prod/b", "pause", "stopped")]
    )
    operator.resume("prod/b")
    await_deliveries(3)
    paused.assert_growing()
    fire(startsAt="2020-01-01T00:00:00Z", endsAt="2020-01-02T00:00:00Z")
    eventually(lambda: json.loads(call(f"http://{listen}/api/v2/alerts")) == [])
    stopped.assert_still()
    spared.assert_growing()
    assert in_force() == [("prod/a", "stop", "stopped")]


def test_a_bad_or_resolved_alert_stops_nothing_and_costs_no_other_its_stop(operator):
    def alert(scope, status="firing", **labels):
        return {"status": status, "startsAt": "1", "labels": {"killcord_scope": scope, **labels}}

    alerts = [alert(""), alert("*"), alert("customers/"), alert("a", "resolved"), alert("c")]
    alerts.append(alert("b", killcord_action="resume"))
    assert "stopped nothing" in call("/v1/alerts", {"alerts": alerts})
    assert [stop["scope"] for stop in operator.status()["stops"]] == ["c"]


def test_metrics_pass_promtool_and_do_not_grow_with_the_fleet(operator, worker, cable):
    before = samples(call("/metrics"))
    worker("reached", "prod/a")
    worker("cut-off", "prod/b", cable.url)
    eventually(lambda: samples(call("/metrics"))["killcord_lease_margin_ratio_count"])
    cable.cut()
    operator.stop("prod")
    eventually(lambda: samples(call("/metrics"))['killcord_workers{state="lost"}'] == 1)
    text = call("/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    after = samples(text)
    assert after.keys() == before.keys()
    ones = ["unconfirmed_stops", "commit_seconds_count", "fenced_seconds_count"]
    assert [after[f"killcord_{name}"] for name in ones] == [1, 1, 1]
    assert after['killcord_lapses_total{evidence="silence"}'] >= 1
    assert after["killcord_stopped_seconds_count"] == 0
    cable.mend()
    eventually(lambda: samples(call("/metrics"))["killcord_stopped_seconds_count"] == 1)


def test_the_alert_rules_fire_when_they_should():
    subprocess.run(
        ["promtool", "test", "rules", ROOT / "tests/on_call/alerts_test.yml"], check=True
    )


def test_the_log_is_structured_and_has_refusals_and_repeats_but_no_secret(processes, monkeypatch):
    log = processes.folder / "log"
    monkeypatch.setenv("KILLCORD_ADMIN_TOKEN", os.environ["KILLCORD_TOKEN"])
    with log.open("w") as file:
        flags = ["--json", "--data", "data", "--listen", "127.0.0.1:0"]
        serve = processes.start(KILLCORD, "serve", *flags, stdout=subprocess.PIPE, stderr=file)
    monkeypatch.setenv("KILLCORD_URL", json.loads(serve.stdout.readline())["url"])
    for _ in range(2):
        killcord_command("stop", "prod", "--id", "twice", "--allow-unmatched")
    call("/v1/stops", {"all": True}, token="a-wrong-secret")
    eventually(lambda: "refused" in log.read_text())
    events = [json.loads(line).get("event") for line in log.read_text().splitlines()]
    assert [event for event in events if event] == ["recorded", "repeated", "refused"]
    assert "a-wrong-secret" not in log.read_text()
    assert os.environ["KILLCORD_TOKEN"] not in log.read_text()


def test_the_server_keeps_to_its_openapi_document(operator, worker, tmp_path):
    worker("agent", "prod/a")
    ran = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            os.environ["KILLCORD_URL"] + "/openapi.json",
            f"--header=Authorization: Bearer {os.environ['KILLCORD_TOKEN']}",
            # A schema cannot say which strings are scopes, tickets or durations.
            "--exclude-checks=positive_data_acceptance",
            "--phases=coverage,fuzzing",
            "--max-examples=10",
            "--seed=1",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
