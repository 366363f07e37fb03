"""Three controllers on etcd, a looping tenant, and the people who are told of it."""

import base64
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook
from support import (
    KILLCORD,
    Cable,
    Processes,
    accepts,
    budget_counts,
    eventually,
    free_address,
    killcord_command,
    set_budget,
)

SIGNING_KEY = "whsec_" + base64.b64encode(b"k" * 32).decode()
ROUTING_KEY = "r" * 32
ADMIN = "the-admin-token-of-a-test"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.attempts += 1
        self.server.may_answer.wait()
        if self.server.status == 200:
            self.server.taken.append((self.path, dict(self.headers), body))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


class Services(ThreadingHTTPServer):
    """Stands for Slack, PagerDuty and a webhook's receiver."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.taken, self.attempts, self.status, self.may_answer = [], 0, 200, threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def sent_to(self, path):
        return [json.loads(body) for to, _, body in self.taken if to == path]

    def hooks(self, kind):
        verified = [
            Webhook(SIGNING_KEY).verify(body, headers)
            for to, headers, body in self.taken
            if to == "/hook?a=1"
        ]
        return [hook["data"] for hook in verified if hook["type"] == f"killcord.{kind}"]


@pytest.fixture
def services():
    with Services() as services:
        yield services
        services.may_answer.set()
        services.shutdown()


@pytest.fixture
def fleet(tmp_path, services, monkeypatch):
    """Has its `controllers`, and their `urls`."""
    fleet = Processes(tmp_path)
    (tmp_path / "notify.toml").write_text(f"""
        unconfirmed_after = "3s"
        console_url = "https://killcord.example.com/"
        [[recipient]]
        kind = "Slack"
        url_env = "SLACK_URL"
        [[recipient]]
        kind = "pagerduty"
        key_env = "ROUTING_KEY"
        url = "{services.url}/v2/enqueue"
        events = ["stop", "trip", "resume"]
        [[recipient]]
        kind = "webhook"
        key_env = "SIGNING_KEY"
        url = "{services.url}/hook?a=1"
    """)
    secrets = {
        "SLACK_URL": f"{services.url}/secret-path",
        "ROUTING_KEY": ROUTING_KEY,
        "SIGNING_KEY": SIGNING_KEY,
    }
    env = {**os.environ, **secrets, "KILLCORD_ADMIN_TOKEN": ADMIN}
    address = free_address()
    etcd, peer = (f"http://{host}:{port}" for host, port in (address, free_address()))
    try:
        fleet.start(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            stderr=subprocess.DEVNULL,
        )
        eventually(
            lambda: (
                accepts(address)
                and subprocess.run(
                    ["etcdctl", "--endpoints", etcd, "endpoint", "health"], capture_output=True
                ).returncode
                == 0
            )
        )
        serve = [
            KILLCORD,
            "serve",
            "--json",
            "--etcd",
            etcd,
            "--listen",
            "127.0.0.1:0",
            "--notify",
            "notify.toml",
        ]
        fleet.controllers, fleet.urls = [], []
        with (tmp_path / "log").open("a") as log:
            for _ in range(3):
                fleet.controllers.append(
                    fleet.start(*serve, env=env, stdout=subprocess.PIPE, stderr=log)
                )
                fleet.urls.append(json.loads(fleet.controllers[-1].stdout.readline())["url"])
        monkeypatch.setenv("KILLCORD_URL", ",".join(fleet.urls))
        monkeypatch.setenv("KILLCORD_TOKEN", ADMIN)
        yield fleet
    finally:
        fleet.kill_all()
    assert not any(
        secret in (tmp_path / "log").read_text()
        for secret in ("secret-path", ROUTING_KEY, SIGNING_KEY)
    )


RACER = """
    import threading
    grant = killcord.connect("prod/mailer", watch=["tenants", "tools"], timeout=45).grant()
    def send(tenant, pause):
        email = grant.derive(f"tenants/{tenant}").derive("tools/send_email")
        while True:
            with email.action():
                effect(tenant)
            time.sleep(pause)
    effect("ready")
    while not os.path.exists("go"):
        time.sleep(0.02)
    threading.Thread(target=send, args=(f"calm-{os.getpid()}", 1), daemon=True).start()
    send("looper", 0.1)
"""


@pytest.mark.parametrize("faults", [False, True])
def test_twenty_workers_race_for_a_budget_of_200(fleet, services, faults):
    cable = Cable(fleet.urls[0])
    fleet.python(RACER, env={**os.environ, "KILLCORD_URL": cable.url})
    for _ in range(19):
        fleet.python(RACER)
    eventually(lambda: len(fleet.effects.lines()) == 20)
    set_budget("emails", "tools/send_email", 200, "pause", "--each", "tenants")
    (fleet.folder / "go").touch()

    def sent():
        return fleet.effects.lines().count("looper")

    if faults:
        eventually(lambda: sent() >= 50)
        cable.cut()
        fleet.kill(fleet.controllers[1])
        # What the silent worker holds is not given again, so either of these can follow.
        eventually(
            lambda: (
                services.hooks("trip")
                or any("tied up" in it["summary"] for it in services.hooks("budget"))
            )
        )
        assert sent() <= 200
        cable.mend()
    trip = eventually(lambda: services.hooks("trip"))[0]
    cable.close()
    link = f"https://killcord.example.com/#/stops/{trip['epoch']}"
    assert trip["link"] == link
    assert (trip["scope"], trip["budget"], trip["by"]) == (
        "tenants/looper",
        "emails",
        "(budget emails)",
    )
    assert any("has reached 80%" in it["summary"] for it in services.hooks("budget"))
    [pause] = json.loads(killcord_command("status", "--json"))["stops"]
    assert (pause["kind"], pause["epoch"]) == ("pause", trip["epoch"])
    fleet.effects.assert_growing()
    assert sent() == budget_counts("emails")[0]["spent"] == 200


def test_each_service_is_told_in_its_own_format_and_text_stays_text(fleet, services):
    assert killcord_command("notify", "test").count("delivered") == 3
    assert [it["event_action"] for it in services.sent_to("/v2/enqueue")] == ["trigger", "resolve"]
    services.taken.clear()
    worker = fleet.start(
        KILLCORD,
        "run",
        "--name",
        "w",
        "--scope",
        "prod/a",
        "--",
        "sh",
        "-c",
        "touch began; sleep 60",
    )
    eventually((fleet.folder / "began").exists)
    worker.send_signal(signal.SIGSTOP)
    reason = '<!channel> & "*so*"\n' + "é" * 500
    killcord_command("stop", "prod", "--reason", reason, "--timeout", "0s", status=4)
    assert "w (" in eventually(lambda: services.hooks("unconfirmed"))[0]["summary"]
    killcord_command("resume", "prod", "--yes")
    eventually(lambda: len(services.taken) >= 8)

    [stop], [resume] = services.hooks("stop"), services.hooks("resume")
    assert stop["reason"] == reason and resume["incidents"] == [stop["id"]]
    slack = services.sent_to("/secret-path")[0]
    assert "&lt;!channel&gt; &amp;" in slack["text"] and stop["id"] in slack["text"]
    link = f"https://killcord.example.com/#/stops/{stop['epoch']}"
    assert slack["text"].endswith(f" <{link}>") and resume["link"] == link
    assert slack["mrkdwn"] is False and not set(slack["text"][: -len(link) - 2]) & set("<>\n")
    trigger, resolve = services.sent_to("/v2/enqueue")
    same = {"routing_key": ROUTING_KEY, "dedup_key": stop["id"]}
    assert resolve == {**same, "event_action": "resolve"}
    payload = trigger.pop("payload")
    assert trigger.pop("links")[0]["href"] == link
    assert trigger == {**same, "event_action": "trigger"}
    assert len(payload["summary"]) <= 1024 and payload["source"] and payload["severity"] == "error"


def test_a_notification_outlasts_a_service_that_fails_and_the_controllers_that_tried(
    fleet, services
):
    services.status = 500
    assert "it replied 500" in killcord_command("notify", "test", status=1)
    services.attempts = 0
    services.may_answer.clear()
    killcord_command("stop", "first", "--allow-unmatched")
    eventually(lambda: services.attempts)
    killcord_command("stop", "second", "--allow-unmatched")
    for controller in fleet.controllers[:2]:
        fleet.kill(controller)
    services.may_answer.set()
    eventually(lambda: "are failing" in killcord_command("status", "--json"))
    services.status = 200
    eventually(lambda: {it["scope"] for it in services.hooks("stop")} == {"first", "second"})
    eventually(lambda: "are failing" not in killcord_command("status", "--json"))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('kind = "teams"', "slack, pagerduty or webhook"),
        ('kind = "slack"\nurl_env = "https://hooks/hunter2"', "name of a variable"),
        ('kind = "slack"\nurl = "hooks/hunter2"', "such as https://"),
        ('kind = "slack"\nurl = "http://127.0.0.1"\nevents = "hunter2"', "wrong type"),
        ('kind = "webhook"\nurl = "http://127.0.0.1"\nkey_env = "HOME"', "24 to 64 bytes"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_no_secret(tmp_path, lines, cause):
    (tmp_path / "notify.toml").write_text(f"[[recipient]]\n{lines}")
    said = killcord_command(
        "serve", "--data", tmp_path / "data", "--notify", tmp_path / "notify.toml", status=1
    )
    assert cause in said and "notify.toml: line" in said and "hunter2" not in said
