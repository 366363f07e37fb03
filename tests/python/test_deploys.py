"""Processes that end without closing their guards."""

import os
import signal
import subprocess

import pytest
from support import eventually, killcord_command

AGENT = """
    import multiprocessing, subprocess, threading
    from concurrent.futures import ProcessPoolExecutor
    guard = killcord.connect("prod/agent", name="agent", lease=1)
    with guard.grant().action() as action:
        {start}
        effect("ready")
        time.sleep(60)
"""
CHILDREN = {
    "command": "effect(subprocess.Popen(['env', '-i', 'sleep', '60']).pid)",
    "fork": "(p := multiprocessing.Process(target=time.sleep, args=[60])).start(); effect(p.pid)",
    "pool": "(p := ProcessPoolExecutor(1)).submit(time.sleep, 60); effect(*p._processes)",
}


def agent(processes, start="pass", **variables):
    before = processes.effects.lines().count("ready")
    process = processes.python(AGENT.format(start=start), env={**os.environ, **variables})
    eventually(lambda: processes.effects.lines().count("ready") > before)
    return process


def names(operator):
    return [worker["name"] for worker in operator.status()["workers"]]


def test_sigterm_says_goodbye_only_once_no_thread_can_act_and_keeps_the_status(processes, operator):
    spin = "threading.Thread(target=lambda: [effect() for _ in range(10**7)], daemon=True).start()"
    process = agent(processes, spin)
    process.terminate()
    while names(operator):
        assert process.poll() is None or not names(operator)
    processes.effects.assert_still()
    assert process.wait() == -signal.SIGTERM
    killcord_command("stop", "prod", "--allow-unmatched")


def test_a_handler_drains_first_and_may_then_raise_the_signal_again(processes, operator):
    process = processes.python("""
        import signal
        guard, asked = killcord.connect("prod/agent", name="agent"), []
        assert signal.signal(signal.SIGTERM, lambda *_: asked.append(1)) == signal.SIG_DFL
        while not (asked and os.path.exists("drained")):
            effect("draining" if asked else "working")
            time.sleep(0.02)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    """)
    processes.effects.assert_growing()
    process.terminate()
    eventually(lambda: "draining" in processes.effects.lines())
    assert names(operator) == ["agent"]
    (processes.folder / "drained").touch()
    assert (process.wait(), names(operator)) == (-signal.SIGTERM, [])


def test_leaving_a_pool_says_goodbye_for_its_workers_though_the_parent_has_no_guard(
    processes, operator
):
    process = processes.python("""
        import multiprocessing
        def join(): killcord.connect("prod/agent")
        with multiprocessing.Pool(3, join) as pool:
            while len(killcord.Client().status()["workers"]) < 3:
                time.sleep(0.02)
            pool.map(time.sleep, [0.3] * 3, 1)
    """)
    assert (process.wait(), names(operator)) == (0, [])


@pytest.mark.parametrize("starts", ["earlier", "later"])
def test_a_neighbour_says_goodbye_after_sigkill(processes, operator, starts):
    if starts == "earlier":
        agent(processes)
    agent(processes).kill()
    if starts == "later":
        agent(processes)
    eventually(lambda: names(operator) == ["agent"])


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("child", CHILDREN)
def test_nobody_says_goodbye_while_a_counted_child_lives(processes, operator, guard, child, sent):
    process = agent(processes, CHILDREN[child])
    process.send_signal(sent)
    assert process.wait() == -sent
    verdict = operator.stop("prod")
    assert verdict["state"] == "fenced"
    os.kill(int(processes.effects.lines()[0]), signal.SIGKILL)
    eventually(lambda: operator.verdict(verdict["epoch"])["state"] == "stopped")


@pytest.mark.parametrize("end", ["raise ValueError", "raise SystemExit"])
def test_nor_does_a_program_that_fails_with_a_child_running(processes, operator, guard, end):
    processes.python(AGENT.format(start=f"{CHILDREN['command']}; {end}")).wait()
    verdict = operator.stop("prod")
    assert verdict["state"] == "fenced"
    os.kill(int(processes.effects.lines()[0]), signal.SIGKILL)
    eventually(lambda: operator.verdict(verdict["epoch"])["state"] == "stopped")


def test_one_that_fails_says_its_own_if_its_exit_ends_the_child(processes, operator):
    child = "multiprocessing.Process(target=time.sleep, args=[60], daemon=True).start()"
    processes.python(AGENT.format(start=f"{child}; raise SystemExit")).wait()
    assert names(operator) == []


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_nor_with_work_elsewhere_or_for_a_program_that_turns_it_off(
    processes, operator, guard, sent
):
    elsewhere = "action.grant.action(cancel=print).__enter__()"
    for process in agent(processes, elsewhere), agent(processes, KILLCORD_WITNESS=" OFF"):
        process.send_signal(sent)
        process.wait()
    assert operator.stop("prod")["counts"]["lapsed"] == 2


def test_after_a_hundred_deploys_and_crashes_a_drill_passes(processes, operator):
    process = processes.python(
        """
        import signal
        for number in range(100):
            ready, tell = os.pipe()
            if not (pid := os.fork()):
                killcord.connect("prod/agent")
                os.write(tell, b".")
                time.sleep(60)
            os.read(ready, 1)
            os.kill(pid, [signal.SIGTERM, signal.SIGKILL, signal.SIGKILL][number % 3])
            os.waitpid(pid, 0)
    """,
        stderr=subprocess.DEVNULL,
    )
    assert process.wait() == 0
    agent(processes)
    killcord_command("drill", "--all")
    assert names(operator) == ["agent"]
