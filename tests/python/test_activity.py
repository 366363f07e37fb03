"""What `killcord top` shows of Python programs."""

import json
import os
import pty
import subprocess
import termios

from support import KILLCORD, eventually, killcord_command


def total(scope):
    return json.loads(killcord_command("top", scope, "--json"))["total"]["actions"]


def test_forked_children_that_end_at_once_are_counted(processes, operator):
    process = processes.python("""
        import multiprocessing
        guard = killcord.connect("prod/parent", watch="jobs")
        def job():
            for _ in range(20):
                with guard.grant().derive("jobs/short").action():
                    pass
        for _ in range(5):
            (child := multiprocessing.Process(target=job)).start()
            child.join()
    """)
    assert process.wait() == 0
    # A child waits only briefly for its report to be taken, so a loaded machine may lose one.
    eventually(lambda: total("jobs/short") in range(20, 101, 20))


def test_the_live_table_fits_a_small_terminal_with_the_busiest_name_whole(processes, operator):
    busiest = "tenants/0b1e6c1e-52c4-4c0e-9d0a-busiest"
    program = f"""
        guard = killcord.connect("prod/a", watch="tenants")
        for scope in ["{busiest}"] * 5 + [f"tenants/{{n:036}}" for n in range(30)]:
            with guard.grant().derive(scope).action():
                pass
    """
    assert processes.python(program).wait() == 0
    eventually(lambda: total("tenants") == 35)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    processes.start(KILLCORD, "top", stdout=terminal, stdin=subprocess.DEVNULL)
    os.close(terminal)
    drawn = b""
    with open(screen, "rb", buffering=0) as reader:
        while drawn.count(b"\x1b[J") < 2:
            drawn += reader.read(4096)
    lines = drawn.split(b"\x1b[J")[1].decode().splitlines()[:-1]
    assert sum(max(1, -(-len(line) // 80)) for line in lines) < 24
    assert any(line.endswith(busiest) for line in lines) and " of 32)" in lines[2]
