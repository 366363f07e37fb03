import subprocess
import time

import pytest
from hosts import until
from installed import LEASE, LOOP

SERVER = f"httpd -p 8080; {LOOP}"


def start_exec(cluster, team, pod, name):
    command = ["kubectl", "exec", "-n", team.name, pod, "--", "sh", "-c", f"NAME={name}; {LOOP}"]
    inside = cluster.enter("control", network_only=True)
    return subprocess.Popen([*inside, *command], env=cluster.environment, stderr=subprocess.DEVNULL)


def test_a_stop_outlasts_execs_restarts_and_a_scale_up(cluster, killcord, team):
    team.deployment("agent", 2)
    team.deployment("other", 2)
    team.wait_for_effects(count=4)
    pods = team.pods("agent")
    execs = [start_exec(cluster, team, pod, f"agent-exec-{pod}") for pod in pods]
    team.wait_for_effects("agent-exec", 2)
    first_runs = {pod: team.runs(pod) for pod in team.pods()}

    killcord("stop", f"{team.scope}/agent")
    with team.silent("agent", then_seconds=5):
        assert all(it.wait(60) != 0 for it in execs)
        execs = [start_exec(cluster, team, pod, "agent-late-exec") for pod in pods]
        team.kubectl("scale", "deployment/agent", "--replicas=4")
        team.wait_for_workers(4, "/agent")
        team.wait_for_effects("other", 2)
    for it in execs:
        it.kill()
        it.wait()

    killcord("resume", f"{team.scope}/agent", "--yes")
    team.wait_for_effects("agent", 4)
    for pod, runs in first_runs.items():
        assert (team.runs(pod) == runs) == pod.startswith("other")


def test_a_node_that_is_cut_off_is_fenced_and_named_whatever_the_api_says(cluster, killcord, team):
    team.pod("near", "n1")
    team.pod("far", "n2")
    team.pod("spared", "n1", {"annotations": {"killcord/scopes": "Tenant/Acme, tools"}})
    team.wait_for_effects(count=3)
    assert [it["name"] for it in killcord.workers("tenant/acme")] == [f"{team.name}/spared"]
    assert [it["name"] for it in killcord.workers("zone/zone-n2")] == [f"{team.name}/far"]

    cluster.cut("n2")
    try:
        cut_at = time.time()
        team.kubectl("delete", "pod/far", "--force", "--grace-period=0")
        killcord("stop", f"{team.scope}/near")
        stop = killcord("stop", f"{team.scope}/far", status=3)
        assert f"{team.name}/far" in stop.stdout
        with team.silent("far"), team.silent("near"):
            team.wait_for_effects("spared")
        assert team.last_effect("far") <= cut_at + LEASE
    finally:
        cluster.heal("n2")
    epoch = str(max(it["epoch"] for it in killcord.json("status")["stops"]))
    until(lambda: killcord.json("status", "--epoch", epoch)["state"] == "stopped", "it is proved")
    assert team.last_effect("far") <= cut_at + LEASE
    killcord.settle()


@pytest.mark.parametrize("seconds", [3, pytest.param(120, marks=pytest.mark.long)])
def test_the_same_processes_carry_on_after_a_pause(killcord, team, seconds):
    # The probe of the docs. This server's listen queue has room for only nine.
    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 20}
    for node in ["n1", "n2"]:
        assert "Warning" not in team.pod(f"on-{node}", node, script=SERVER, livenessProbe=probe)
    team.wait_for_effects(count=2)

    killcord("pause", team.scope)
    with team.silent(then_seconds=seconds):
        team.pod("new", "n1")
        team.wait_for_workers(3)

    killcord("resume", team.scope, "--yes")
    team.wait_for_effects(count=3)
    time.sleep(3)
    assert [len(team.runs(pod)) for pod in team.pods()] == [1, 1, 1]


def test_a_probe_that_would_kill_a_paused_pod_is_warned_of(killcord, team):
    warning = team.pod("web", "n1", livenessProbe={"exec": {"command": ["sleep", "0"]}})
    assert "liveness probe of work" in warning and "tcpSocket" in warning
    team.wait_for_workers(1)
    for command in [["status", team.scope], ["pause", team.scope, "--dry-run"]]:
        said = killcord(*command).stdout
        assert "probe" in said and f"{team.name}/web" in said and " 30" in said


@pytest.mark.long
def test_a_stop_on_a_cron_job_holds_its_jobs_replacements_at_the_gate(killcord, team):
    job = {"spec": {"template": {"spec": {**team.spec(), "restartPolicy": "Never"}}}}
    spec = {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": job}
    team.create("CronJob", "nightly", "batch/v1", spec=spec)
    team.kubectl("create", "job", "run-1", "--from=cronjob/nightly")
    team.wait_for_effects()
    [first] = team.pods()

    killcord("stop", f"{team.scope}/nightly")
    with team.silent():
        until(
            lambda: [it for it in killcord.workers(team.scope) if not it["name"].endswith(first)],
            "the replacement joins",
        )
    killcord("resume", f"{team.scope}/nightly", "--yes")
    team.wait_for_effects()
    assert len(team.pods()) == 2
