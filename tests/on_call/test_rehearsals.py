import json

import pytest
from support import killcord_command


def test_a_drill_and_a_dry_run_leave_no_gap(operator, processes):
    processes.python("""
        grant = killcord.connect("prod/a", name="busy", lease=30).grant()
        while True:
            with grant.action("work", wait=0) as action:
                effect()
                time.sleep(0.01)
                action.check()
                for _ in range(1000): grant.check()
    """)
    processes.effects.assert_growing()
    epoch = operator.status()["epoch"]
    assert "busy" in killcord_command("stop", "prod", "--dry-run")
    assert operator.status()["epoch"] == epoch
    for _ in range(10):
        drill = json.loads(killcord_command("drill", "prod", "--json"))
        assert drill["counts"]["stopped"] == 1 and drill["last_answer_ms"] > 0
    # One refusal, however brief, would have ended the loop.
    processes.effects.assert_growing()
    assert operator.status()["stops"] == []


def test_a_drill_names_a_worker_that_is_cut_off(worker, cable):
    reached, cut_off = worker("reached", "prod/a"), worker("cut-off", "prod/b", cable.url)
    cable.cut()
    report = killcord_command("drill", "--all", status=3)
    assert "cut-off" in report and "reached" not in report and "stopped" not in report
    cable.mend()
    reached.assert_growing()
    cut_off.assert_growing()


@pytest.mark.parametrize("command", [["drill"], ["stop", "--dry-run"]])
def test_a_typo_is_no_success(worker, command):
    worker("agent", "prod/billing")
    assert "prod/billing" in killcord_command(*command, "prod/biling", status=6)


def test_a_drill_needs_the_right_to_stop(token, monkeypatch):
    viewer, stopper = token("viewer"), token("stopper", "--scope", "dev")
    for secret in viewer, stopper:
        monkeypatch.setenv("KILLCORD_TOKEN", secret)
        assert "may not" in killcord_command("drill", "prod", status=1)
