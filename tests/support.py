import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parent.parent
KILLCORD = str(Path(sys.executable).with_name("killcord"))
LEASE = 2.0


def eventually(happened):
    """Gives far longer than anything takes."""
    deadline = time.monotonic() + 45
    while not (result := happened()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def killcord_command(*arguments, status=0, env=None):
    ran = subprocess.run(
        [KILLCORD, *map(str, arguments)], capture_output=True, text=True, timeout=60, env=env
    )
    assert ran.returncode == status, ran
    return (ran.stdout if status == 0 else ran.stdout + ran.stderr).strip()


def free_address():
    """On a loopback address of this process's own, so that no other test can take the port."""
    host = socket.inet_ntoa((0x7F400000 | os.getpid() % 0x3FFFFF).to_bytes(4, "big"))
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()


def accepts(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


class Effects:
    """A file to which workers add a line for each effect."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def lines(self):
        return self.path.read_text().splitlines()

    def assert_growing(self):
        before = len(self.lines())
        eventually(lambda: len(self.lines()) > before)

    def assert_still(self):
        before = self.lines()
        time.sleep(0.5)
        assert self.lines() == before


class Processes:
    """Each has a process group of its own, which is killed when the test ends."""

    PRELUDE = """
import killcord, os, sys, time
def effect(text=""):
    with open("effects", "a") as file: file.write(f"{text}\\n")
"""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.effects = Effects(folder / "effects")

    def start(self, *command, **options):
        process = subprocess.Popen(
            list(map(str, command)), cwd=self.folder, start_new_session=True, text=True, **options
        )
        self.started.append(process)
        return process

    def write(self, name, source):
        (self.folder / name).write_text(self.PRELUDE + textwrap.dedent(source))
        return name

    def python(self, source, **options):
        return self.start(
            sys.executable, self.write(f"script{len(self.started)}.py", source), **options
        )

    def kill(self, process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self.started[self.started.index(process)] = None

    def kill_all(self):
        for process in filter(None, self.started):
            self.kill(process)


class Cable:
    """A way to the controller that can go silent, as a network does."""

    def __init__(self, url=None):
        self.target = urlsplit(url or os.environ["KILLCORD_URL"])
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.whole = threading.Event()
        self.whole.set()
        self.cut, self.mend = self.whole.clear, self.whole.set
        self.delay = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection((self.target.hostname, self.target.port))
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(65536)) and self.whole.wait():
                time.sleep(self.delay)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.mend()
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


def shell_loop(effects):
    path = shlex.quote(str(effects.path))
    return f"exec 3>>{path}; while [ -e {path} ]; do echo $$ >&3; sleep 0.02; done"


def set_budget(name, scope, limit, then, *flags):
    """For a month, so that no window turns during a test."""
    terms = ["--scope", scope, "--limit", limit, "--per", "1mo", "--then", then]
    return killcord_command("budget", "set", name, *terms, *flags)


def budget_counts(name):
    [budget] = json.loads(killcord_command("budget", "list", name, "--json"))["budgets"]
    return budget["counts"]


def settled_spending(name):
    """What is spent, once nothing is given out any more."""
    eventually(lambda: all(count["given_out"] == 0 for count in budget_counts(name)))
    return sum(count["spent"] for count in budget_counts(name))
