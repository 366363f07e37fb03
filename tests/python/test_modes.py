"""Modes, and guards that start without a controller."""

import os
import subprocess

import pytest
from support import LEASE, eventually, killcord_command

import killcord

NOWHERE = "http://127.0.0.1:1"


def test_an_observer_goes_on_and_logs_and_counts_what_it_would_have_done(guard, operator, caplog):
    with killcord.connect("prod/observer", watch="tools", mode=" Observe") as observer:
        with observer.grant().action() as running:
            said = killcord_command("stop", "prod", status=4)
            # A stop does not wait for an observer to hear.
            eventually(lambda: observer.observed["cancelled"] == 1)
            running.check()
        assert "1 of 1 stopped; 1 observer goes on" in said
        with observer.grant().derive("unwatched").action():
            assert observer.observed == {"refused": 1, "held": 0, "cancelled": 1}
        eventually(lambda: "would have refused work: stopped at epoch 2" in caplog.text)
        assert not operator.is_stopped("prod")
        assert "observe" in killcord_command("status")
        assert "mode observe" in killcord_command("receipt", "--epoch", 2)
        killcord_command("drill", "--all")


def test_an_observer_starts_with_no_controller_and_its_tickets_are_good_elsewhere(guard):
    with killcord.connect("prod/agent", watch="jobs", mode="observe", url=NOWHERE) as observer:
        with observer.grant().derive("jobs/1").action() as action:
            ticket = action.grant.ticket
        observer.redeem(guard.grant().ticket).check()
    guard.redeem(ticket).check()
    killcord.Client().stop("jobs/1")
    with pytest.raises(killcord.Stopped):
        guard.redeem(ticket)


def test_a_guard_that_fails_open_works_through_an_outage_and_then_obeys(operator, cable, caplog):
    with killcord.connect("prod/open", mode="fail_open", lease=1, url=cable.url) as guard:
        grant = guard.grant()
        cable.cut()
        verdict = operator.stop("prod")
        assert (verdict["state"], verdict["failing_open"]) == ("committed", 1)
        eventually(lambda: "failing open" in caplog.text)
        with grant.action(wait=0):
            pass
        cable.mend()
        eventually(lambda: operator.is_stopped("prod"))
        with pytest.raises(killcord.Stopped):
            grant.check()


@pytest.mark.parametrize("mode", ["observe", "fail-open"])
def test_a_token_must_allow_the_mode(operator, mode):
    plain = killcord_command("token", "create", "plain", "--role", "worker")
    with pytest.raises(killcord.Denied, match=f"--allow {mode}"):
        # An observer waits only a moment for its answer.
        eventually(lambda: killcord.connect("prod/a", mode=mode, token=plain).close() and None)
    allowed = killcord_command("token", "create", "allowed", "--role", "worker", "--allow", mode)
    with killcord.connect("prod/a", mode=mode, token=allowed):
        eventually(lambda: [it["mode"] for it in operator.status()["workers"]] == [mode])


def test_off_connects_to_nothing_and_says_so_once(processes, operator):
    process = processes.python(
        """
        for _ in range(2):
            guard = killcord.connect("prod/a", watch="tools")
            with guard.redeem(guard.grant().derive("tools/x").ticket).action(cancel=print):
                assert killcord.Client().status()["workers"] == []
        """,
        env={**os.environ, "KILLCORD_MODE": "OFF\r\n"},
        stderr=subprocess.PIPE,
    )
    assert (process.communicate()[1].count("no stop reaches it"), process.returncode) == (1, 0)
    with pytest.raises(killcord.Invalid, match="enforce, fail-open, observe, off"):
        killcord.connect("prod/a", mode="dry")


def test_a_guard_that_does_not_wait_is_held_and_logs_that_and_its_release(operator, cable, caplog):
    operator.stop("tools/email")
    cable.cut()
    with killcord.connect("prod/a", watch="tools", wait=False, lease=LEASE, url=cable.url) as guard:
        grant = guard.grant()
        email = grant.derive("tools/email")
        for step in grant.check, lambda: grant.ticket:
            with pytest.raises(killcord.Held):
                step()
        eventually(lambda: "held for want of a lease" in caplog.text)
        cable.mend()
        with grant.action():
            operator.resume("tools/email")
        eventually(lambda: "released" in caplog.text)
        guard.redeem(guard.grant().ticket)
        with pytest.raises(killcord.Stopped):
            email.check()


def test_a_stop_by_name_reaches_forks_and_spares_a_replica(processes, operator, guard):
    processes.python("""
        grant = killcord.connect("prod/agent", name="bad").grant()
        os.fork()
        try:
            while True:
                with grant.action():
                    effect(os.getpid())
                time.sleep(0.02)
        except killcord.Stopped:
            time.sleep(60)
    """)
    eventually(lambda: len(set(processes.effects.lines())) == 2)
    verdict = operator.stop(worker="BAD")
    assert (verdict["state"], verdict["counts"]["stopped"]) == ("stopped", 2)
    processes.effects.assert_still()
    guard.grant().check()
    assert not operator.is_stopped("prod/agent")
    assert operator.resume(worker="bad") == [verdict["epoch"]]


def test_a_tool_between_calls_is_matched_and_offered_for_a_slip(guard, operator):
    guard.grant().derive("tools/send_email").check()
    assert "are tools/send_email" in killcord_command("stop", "tools/send_emial", status=6)
    killcord_command("stop", "tools/send_email")


def test_resume_takes_an_epoch_and_says_when_it_found_nothing(operator, caplog):
    epoch = operator.stop("prod/billing")["epoch"]
    assert operator.resume("prod/biling") == [] and "nearby: prod/billing" in caplog.text
    assert operator.resume(epoch) == [epoch]
    for wrong in 999, [epoch], 2.0:
        with pytest.raises(killcord.Invalid):
            operator.resume(wrong)
