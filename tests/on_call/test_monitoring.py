import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from hashlib import sha256
from pathlib import Path

import pytest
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


def start_alertmanager(processes, config):
    (processes.folder / "config.yml").write_text(config)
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
    return listen


def alert(scope, status="firing", starts="1", **labels):
    return {"status": status, "startsAt": starts, "labels": {"killcord_scope": scope, **labels}}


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
    listen = start_alertmanager(processes, json.dumps(config))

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
    alerts = [alert(""), alert("*"), alert("customers/"), alert("a", "resolved"), alert("c")]
    alerts.append(alert("b", killcord_action="resume"))
    assert "stopped nothing" in call("/v1/alerts", {"alerts": alerts})
    assert [stop["scope"] for stop in operator.status()["stops"]] == ["c"]


@pytest.mark.parametrize(("group_by", "jobs"), [("killcord_scope", 20), ("alertname", 2000)])
def test_the_shipped_receiver_outlives_a_controller(operator, processes, token, group_by, jobs):
    (processes.folder / "killcord-token").write_text(token("stopper"))
    config = (ROOT / "deploy/alertmanager.yml").read_text().replace("/etc/alertmanager/", "")
    config = config.replace("[killcord_scope]", f"[{group_by}]")
    gone = "http://{}:{}".format(*free_address())
    for number, url in enumerate([gone, *[os.environ["KILLCORD_URL"]] * 2], 1):
        config = config.replace(f"https://killcord-{number}.internal:7117", url)
    listen = start_alertmanager(processes, config)
    notes = {"summary": "It spends too much. " * 40}
    labels = [{"alertname": "Spend", "killcord_scope": f"jobs/{job}"} for job in range(jobs)]
    alerts = [{"labels": own, "annotations": notes} for own in labels]
    assert call(f"http://{listen}/api/v2/alerts", alerts) == ""
    eventually(lambda: operator.status()["stops_total"] == jobs)
    assert operator.status()["epoch"] == jobs + 2


def test_a_firing_whose_start_moves_back_does_not_undo_a_resume(operator):
    def fire(starts):
        return json.loads(call("/v1/alerts", {"alerts": [alert("a", starts=starts)]}))["epochs"]

    assert fire("2020-01-01T12:00:00.123456789Z") == [2]
    operator.resume("a")
    assert fire("2020-01-01T11:59:58Z") == fire("2020-01-01T13:00:00.123+01:00") == [2]
    assert fire("2020-01-01T12:05:00Z") == [4]


def test_a_firing_that_the_last_release_recorded_is_not_recorded_again(operator):
    firing = alert("a", starts="2020-01-01T12:00:00Z")
    text = json.dumps([firing["labels"], firing["startsAt"]], separators=(",", ":"))
    call("/v1/stops", {"scope": "a", "id": "alert-" + sha256(text.encode()).hexdigest()[:32]})
    assert json.loads(call("/v1/alerts", {"alerts": [firing]})) == {"epochs": [2]}


def test_alerts_that_were_left_out_or_had_no_data_stop_nothing_and_are_reported(operator):
    alerts = [alert("a", alertname=name) for name in ["DatasourceNoData", "DatasourceError"]]
    reply = json.loads(call("/v1/alerts", {"alerts": [*alerts, alert("b")], "truncatedAlerts": 7}))
    assert reply["epochs"] == [None, None, 2]
    assert "left out 7 alerts" in reply["warnings"][0]
    assert "2 alerts" in reply["warnings"][1]
    assert samples(call("/metrics"))["killcord_truncated_alerts_total"] == 7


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
