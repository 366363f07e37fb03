import asyncio
import ctypes
import os
import pickle
import threading
import time

import pytest
from support import LEASE, eventually, killcord_command

import killcord


def test_a_stop_voids_grants_and_tickets_for_good(operator, guard):
    grant = guard.grant()
    job = grant.derive(f" Jobs/{killcord.segment('a b/c')} ")
    ticket = job.ticket
    assert operator.stop("jobs/a%20b%2fc", reason="why")["state"] == "stopped"
    assert len(operator.resume("jobs/a%20b%2fc")) == 1
    grant.check()
    for attempt in (
        job.check,
        job.action().__enter__,
        lambda: job.derive("tools/x"),
        lambda: guard.redeem(ticket),
    ):
        with pytest.raises(killcord.Stopped) as raised:
            attempt()
        stop = pickle.loads(pickle.dumps(raised.value))
        assert (stop.epoch, stop.reason, isinstance(stop, Exception)) == (2, "why", False)


def test_a_blocking_action_holds_the_verdict_at_fenced_until_it_leaves(operator, guard):
    with guard.grant().action("long-call") as action:
        verdict = operator.stop("prod", timeout=0.5)
        verdict = eventually(
            lambda: (v := operator.verdict(verdict["epoch"]))["state"] != "committed" and v
        )
        with pytest.raises(killcord.Stopped):
            action.wait(60)
        action.end()
        verdict = operator.verdict(verdict["epoch"], wait=0.3)
        assert (verdict["state"], verdict["unconfirmed"][0]["note"]) == ("fenced", "long-call")
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"


@pytest.mark.parametrize("hold", ["pause", "lapse"])
async def test_a_hold_makes_work_wait_for_as_long_as_it_allows(operator, guard, cable, hold):
    grant = guard.grant()
    if hold == "pause":
        operator.pause("prod")
    else:
        cable.cut()
        time.sleep(LEASE)
    for attempt in (
        grant.check,
        grant.action(wait=0.05).__enter__,
        lambda: guard.redeem(grant.ticket, wait=0.05),
    ):
        with pytest.raises(killcord.Held):
            attempt()
    for waiting in (
        grant.action(wait=0.05).__aenter__,
        lambda: guard.aredeem(grant.ticket, wait=0.05),
    ):
        with pytest.raises(killcord.Held):
            await waiting()

    def blocking():
        with guard.redeem(grant.ticket).action():
            pass

    async def awaiting():
        async with grant.action():
            pass

    work = asyncio.gather(asyncio.to_thread(blocking), awaiting(), guard.aredeem(grant.ticket))
    await asyncio.sleep(0.3)
    assert not work.done()
    cable.mend()
    operator.resume("prod")
    await work


async def test_a_stop_cancels_the_task_and_the_verdict_waits_for_its_clean_up(operator, guard):
    inside, may_finish, cancelled = asyncio.Event(), asyncio.Event(), []

    @killcord.guarded("tools/browser")
    async def tool():
        inside.set()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)
            await may_finish.wait()

    async def agent():
        with pytest.raises(killcord.Stopped):
            async with guard.grant().action():
                await tool()
        await asyncio.sleep(0.01)
        return getattr(asyncio.current_task(), "cancelling", int)()

    task = asyncio.create_task(agent())
    await inside.wait()
    verdict = await asyncio.to_thread(operator.stop, "prod", timeout=1)
    await asyncio.to_thread(eventually, lambda: cancelled)
    assert operator.verdict(verdict["epoch"])["state"] == "fenced"
    may_finish.set()
    assert await task == 0
    assert operator.verdict(verdict["epoch"], wait=30)["state"] == "stopped"


async def test_a_thread_that_outlives_its_cancelled_task_keeps_the_worker_draining(operator, guard):
    epochs, may_finish = [], threading.Event()

    def blocking():
        epochs.append(operator.stop("prod", timeout=0)["epoch"])
        may_finish.wait(30)

    with pytest.raises(killcord.Stopped):
        async with guard.grant().action():
            await asyncio.to_thread(blocking)
    assert operator.verdict(eventually(lambda: epochs)[0], wait=0.5)["state"] == "fenced"
    may_finish.set()
    assert operator.verdict(epochs[0], wait=30)["state"] == "stopped"


async def test_any_other_cancellation_stays_what_it_is(guard):
    async def work():
        async with guard.grant().action():
            await asyncio.sleep(60)

    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(work(), 0.05)


def test_the_current_grant_is_the_innermost(guard):
    seen = killcord.guarded("tools/a")(killcord.current)
    with guard.grant() as outer:
        assert "tools/a" in repr(seen())
        assert killcord.current() is killcord.guarded(killcord.current)() is outer
    with pytest.raises(killcord.Error, match="no current grant"):
        seen()


def test_renewal_needs_no_gil(operator):
    with killcord.connect("prod", lease=LEASE) as guard:
        grant = guard.grant()
        ctypes.PyDLL(None).sleep(int(2 * LEASE))
        grant.check()


def test_guards_share_one_thread_for_leases_and_one_for_the_log(processes):
    script = processes.python("""
        guards = [killcord.connect(f"prod/{number}") for number in range(5)]
        assert len(os.listdir("/proc/self/task")) == 3
    """)
    assert script.wait() == 0


async def test_a_ticket_ahead_of_the_view_is_redeemed(operator, guard):
    for redeem in guard.aredeem, lambda ticket: asyncio.to_thread(guard.redeem, ticket):
        operator.stop("elsewhere")
        (await redeem(killcord_command("ticket", "--scope", "jobs/1"))).check()


def test_bad_input_raises_an_ordinary_exception_that_names_the_cause(operator, guard):
    for attempt, kind, cause in [
        (lambda: killcord.connect("customers/"), ValueError, "empty segment"),
        (lambda: killcord.connect([]), ValueError, "at least one scope"),
        (lambda: killcord.connect("a\ud800"), UnicodeError, "surrogate"),
        (lambda: killcord.connect("a", url="ftp://x"), ValueError, "scheme"),
        (lambda: killcord.connect("a", lease=float("nan")), ValueError, "lease"),
        (lambda: killcord.connect("a", lease=float("inf")), ValueError, "max-lease"),
        (lambda: killcord.connect("a", token="wrong"), PermissionError, "does not know this token"),
        (lambda: killcord.connect("a", url="127.0.0.1:1", timeout=0.3), ConnectionError, "refused"),
        (lambda: guard.redeem("kc1.nonsense"), ValueError, "damaged"),
        (lambda: guard.grant().derive("other"), ValueError, "would not hear"),
        (lambda: guard.grant().action(wait=-1), ValueError, "wait"),
        (lambda: operator.stop(""), ValueError, "empty"),
        (lambda: operator.stop(), ValueError, "all"),
        (lambda: operator.resume(""), ValueError, "empty"),
        (
            lambda: killcord.Client("127.0.0.1:1").stop("a", id="x"),
            ConnectionError,
            "repeat it with id='x'",
        ),
    ]:
        with pytest.raises(kind, match=cause):
            attempt()
    assert operator.status()["stops_total"] == 0
    assert "KILLCORD_TICKET" not in os.environ


def test_is_stopped_says_what_is_so_now(operator, guard, caplog):
    operator.pause("prod")
    assert operator.stop("prdo")["warnings"] and "stop 3 on prdo matched nothing" in caplog.text
    assert not operator.is_stopped("prod") and not operator.is_stopped("prdo")
    assert operator.is_stopped("prdo", allow_unmatched=True)
    operator.resume("prod")
    with guard.grant().action():
        epoch = operator.stop("prod", id="once", timeout=0)["epoch"]
        assert not operator.is_stopped("prod")
    operator.verdict(epoch, wait=30)
    assert operator.is_stopped(" Prod/agent ") and not operator.is_stopped(all=True)
    operator.resume("prod")
    assert operator.stop("prod", id="once")["lifted"] and "has been lifted" in caplog.text
    assert not operator.is_stopped("prod")
