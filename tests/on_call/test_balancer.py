"""The shipped HAProxy configuration, before controllers that are unwell."""

import contextlib
import secrets
import signal
import subprocess

import pytest
from balancer import certificate, start_etcd, start_haproxy
from support import KILLCORD, Cable, eventually, free_address, killcord_command


@pytest.fixture
def serve(processes, monkeypatch):
    """Starts a controller with TLS, and gives it with its address."""
    cert, key = certificate(processes.folder, free_address()[0])
    secret = secrets.token_hex()
    for name, value in {"ADMIN_TOKEN": secret, "TOKEN": secret, "CA_FILE": cert}.items():
        monkeypatch.setenv(f"KILLCORD_{name}", str(value))

    def serve(*store):
        address = "{}:{}".format(*free_address())
        options = ["--listen", address, "--tls-cert", cert, "--tls-key", key]
        process = processes.start(KILLCORD, "serve", *store, *options, stdout=subprocess.PIPE)
        assert "listening" in process.stdout.readline()
        return process, address

    return serve


def await_down(processes, *servers):
    log = processes.folder / "haproxy.log"
    eventually(lambda: all(f"Server {name} is DOWN" in log.read_text() for name in servers))


def test_two_frozen_controllers_and_a_slow_one_still_carry_a_worker_and_a_stop(
    processes, serve, worker, monkeypatch
):
    (_, address), (frozen, silent) = serve("--data", "slow"), serve("--data", "frozen")
    frozen.send_signal(signal.SIGSTOP)
    with contextlib.closing(Cable(f"https://{address}")) as slow:
        slow.delay = 0.3
        controllers = [slow.url.removeprefix("http://"), silent, silent]
        front = start_haproxy(processes, free_address()[0], controllers)
        await_down(processes, "workers/one", "operators/one", "alive/two", "alive/three")
        effects = worker("w", "prod/a", front.replace(":7127", ":7117"), lease=20)
        monkeypatch.setenv("KILLCORD_URL", front)
        killcord_command("stop", "prod")
    effects.assert_still()


def test_stops_avoid_a_controller_that_is_cut_off_from_its_store(processes, serve, monkeypatch):
    host, _ = free_address()
    etcd = start_etcd(processes, host)
    with contextlib.closing(Cable(etcd)) as cable:
        controllers = [serve("--etcd", url)[1] for url in (cable.url, etcd)]
        cable.cut()
        front = start_haproxy(processes, host, [*controllers, controllers[1]])
        await_down(processes, "operators/one")
        monkeypatch.setenv("KILLCORD_URL", front)
        for number in range(3):
            killcord_command("stop", f"prod/{number}", "--allow-unmatched")
