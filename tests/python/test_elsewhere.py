import asyncio
import os
import signal
import threading

import pytest
from support import LEASE, eventually

import killcord


def marked(operator):
    return [worker["marked"] for worker in operator.status()["workers"]]


def test_a_detached_action_is_draining_until_its_hook_succeeds(operator, guard):
    reachable, calls = threading.Event(), []

    def cancel():
        calls.append(True)
        if not reachable.is_set():
            raise ConnectionError

    with guard.grant().action("train", cancel=cancel) as action:
        assert marked(operator) == [True]
        action.detach()
    assert not calls
    epoch = operator.stop("prod", timeout=0)["epoch"]
    eventually(lambda: len(calls) > 2 and "ConnectionError" in str(operator.verdict(epoch)))
    assert operator.verdict(epoch)["state"] == "fenced"
    reachable.set()
    assert operator.verdict(epoch, wait=30)["state"] == "stopped"
    eventually(lambda: marked(operator) == [False])


def test_work_handed_over_just_after_the_hook_ran_is_cancelled_too(operator, guard):
    jobs, calls = [], []
    with guard.grant().action(cancel=lambda: calls.append(jobs.clear())) as action:
        epoch = operator.stop("prod", timeout=0)["epoch"]
        eventually(lambda: calls)
        jobs.append("late")
        action.detach()
    assert operator.verdict(epoch, wait=30)["state"] == "stopped"
    assert not jobs


async def test_the_hook_runs_after_an_error_and_not_after_work_that_finished(operator, guard):
    calls = []

    async def cancel():
        calls.append(True)

    async with guard.grant().action(cancel=cancel):
        pass
    with guard.grant().action(cancel=cancel) as action:
        action.detach()
    action.end()
    assert operator.stop("prod")["state"] == "stopped"
    assert not calls
    operator.resume("prod")
    await asyncio.sleep(LEASE / 2)
    with pytest.raises(KeyError):
        async with guard.grant().action(cancel=cancel):
            raise KeyError
    eventually(lambda: calls)


def test_nothing_is_handed_over_before_the_mark_is_stored(guard, cable):
    cable.cut()
    with pytest.raises(killcord.Held), guard.grant().action(cancel=print, wait=0.3):
        pytest.fail("the entry is not marked")


@pytest.mark.parametrize("ending", ["exit", "killed fork"])
def test_no_goodbye_is_said_while_work_elsewhere_is_open(operator, processes, ending):
    script = processes.python(f"""
        guard = killcord.connect("prod", lease={LEASE})
        if {ending != "exit"} and os.fork():
            os.wait()
            sys.exit()
        with guard.grant().action(cancel=print) as action:
            action.detach()
        effect(os.getpid())
        time.sleep({0 if ending == "exit" else 60})
    """)
    pid = int(eventually(processes.effects.lines)[0])
    if ending != "exit":
        os.kill(pid, signal.SIGKILL)
    assert script.wait() == 0
    verdict = operator.stop("prod")
    assert (verdict["state"], verdict["counts"]["lapsed"], marked(operator)) == (
        "fenced",
        1,
        [True],
    )
