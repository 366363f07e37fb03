import contextlib
import secrets
import subprocess

from balancer import certificate, start_haproxy
from support import KILLCORD, Cable, eventually, free_address, killcord_command


def test_a_stop_passes_when_every_controller_is_too_slow_for_the_health_check(
    processes, worker, monkeypatch
):
    host, port = free_address()
    cert, key = certificate(processes.folder, host)
    secret = secrets.token_hex()
    for name, value in {"ADMIN_TOKEN": secret, "TOKEN": secret, "CA_FILE": cert}.items():
        monkeypatch.setenv(f"KILLCORD_{name}", str(value))
    serve = ["--data", "data", "--listen", f"{host}:{port}", "--tls-cert", cert, "--tls-key", key]
    assert processes.start(KILLCORD, "serve", *serve, stdout=subprocess.PIPE).stdout.readline()
    direct = f"https://{host}:{port}"
    effects = worker("w", "prod/a", direct)

    with contextlib.closing(Cable(direct)) as slow:
        slow.delay = 0.3
        front = start_haproxy(processes, host, [slow.url.removeprefix("http://")] * 3)
        log = processes.folder / "haproxy.log"
        eventually(lambda: log.read_text().count("Server operators/") >= 3)
        monkeypatch.setenv("KILLCORD_URL", front)
        killcord_command("stop", "prod")
    effects.assert_still()
