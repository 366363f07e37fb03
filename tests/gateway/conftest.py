import json
import os
import subprocess

import pytest
from mock_upstream import REAL_KEY, Upstream
from support import KILLCORD, LEASE, killcord_command


@pytest.fixture
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """The files of a certificate for 127.0.0.1, and of its key."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa -nodes -subj /CN=test -keyout key.pem -out cert.pem "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.fixture
def key(operator):
    return killcord_command("token", "create", "a", "--role", "agent", "--scope", "prod/a")


@pytest.fixture
def gateway(processes, cable):
    """Starts one, with these routes or flags. The process has its `url`."""
    token = killcord_command("token", "create", "gateway", "--role", "worker")

    def start(*flags, routes=None, **variables):
        name = f"gateway{len(processes.started)}"
        if routes:
            (processes.folder / f"{name}.toml").write_text(routes)
            flags = [*flags, "--config", f"{name}.toml"]
        env = {
            **{name: it for name, it in os.environ.items() if not name.lower().endswith("_proxy")},
            "KILLCORD_URL": cable.url,
            "KILLCORD_TOKEN": token,
            "REAL_KEY": REAL_KEY,
            **variables,
        }
        with (processes.folder / "log").open("a") as log:
            process = processes.start(
                KILLCORD,
                "gateway",
                "--json",
                "--listen",
                "127.0.0.1:0",
                "--lease",
                f"{LEASE}s",
                "--name",
                name,
                *flags,
                env=env,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        started = process.stdout.readline()
        assert started, (processes.folder / "log").read_text()
        process.url = json.loads(started)["url"]
        return process

    return start


@pytest.fixture
def url(gateway, upstream):
    return gateway(
        routes=f"""
        [[route]]
        upstream = "{upstream.url}"
        key_env = "REAL_KEY"
        scope = "models/mock"
        caller_scopes = ["customers"]
        cleanup = ["post /v1/batches/*/cancel"]
        wait = "300ms"
    """
    ).url
