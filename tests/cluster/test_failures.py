import json
import time

import pytest
from hosts import until
from installed import LEASE, ON_ETCD


@pytest.mark.parametrize(
    ("signal", "node"),
    [
        ("KILL", "n1"),
        ("STOP", "n2"),
        pytest.param("KILL", "n2", marks=pytest.mark.long),
        pytest.param("STOP", "n1", marks=pytest.mark.long),
    ],
)
def test_the_keeper_freezes_what_a_dead_or_hung_agent_leaves(killcord, team, signal, node):
    team.pod("work", node)
    team.wait_for_effects()
    # The agent replaces a keeper that fails in the same way.
    first_keeper = killcord.keeper(node)
    killcord.signal(node, signal, first_keeper)
    until(
        lambda: killcord.keeper(node).isdigit() and killcord.keeper(node) != first_keeper,
        "a keeper",
    )

    # Or the kubelet would start another agent in time.
    kubelet = killcord.process(node, ".*/kubelet .*")
    killcord.signal(node, "STOP", kubelet)
    try:
        killcord.signal(node, signal, killcord.agent(node))
        failed_at = time.time()
        assert team.wait_for_silence("work") <= failed_at + LEASE
        assert not killcord.agent(node)
    finally:
        killcord.signal(node, "CONT", kubelet)
    team.wait_for_effects()
    assert len(team.runs("work")) == 1
    assert len(killcord.workers(team.scope)) == 1
    killcord.settle()


def test_with_the_agents_pods_deleted_nothing_acts_and_nothing_new_starts(killcord, team):
    team.deployment("old", 2)
    team.wait_for_effects(count=2)

    def schedule_agents(where):
        patch = json.dumps({"spec": {"template": {"spec": {"nodeSelector": {"only": where}}}}})
        killcord.kubectl("patch", "daemonset/killcord-node", "-n", "killcord", "-p", patch)

    schedule_agents("nowhere")
    try:
        until(lambda: not killcord.agent("n1") and not killcord.agent("n2"), "the agents end")
        ended_at = time.time()
        team.deployment("new", 2)
        killcord("stop", f"{team.scope}/old", status=3)
        with team.silent():
            until(
                lambda: all(
                    "waiting" in team.kubectl("logs", it, "-c", "killcord-gate")
                    for it in team.pods("new")
                ),
                "they reach their gates",
            )
        assert team.last_effect("old") <= ended_at + LEASE and not team.sizes("new")
        # The stop still ends what it covered, although no agent heard of it while it was in force.
        killcord("resume", f"{team.scope}/old", "--yes")
    finally:
        schedule_agents(None)
    team.wait_for_effects(count=4)
    assert [len(team.runs(pod)) for pod in team.pods("old")] == [2, 2]
    killcord.settle()


def test_an_upgrade_holds_nobody(killcord, team):
    team.deployment("agent", 2)
    team.wait_for_effects(count=2)
    agents = [killcord.agent(node) for node in ["n1", "n2"]]
    entries = [it["serial"] for it in killcord.workers(team.scope)]

    with killcord.holding_nobody():
        changes = [
            "--set=node.resources.requests.cpu=51m",
            "--set=controller.args={--forget-after=2h}",
        ]
        killcord.helm("upgrade", *ON_ETCD, *changes)
        killcord.settle()
        until(
            lambda: all(killcord.agent(it).isdigit() for it in ["n1", "n2"]), "the old agents end"
        )
        time.sleep(LEASE)
    assert killcord.agent("n1") != agents[0] and killcord.agent("n2") != agents[1]
    assert [it["serial"] for it in killcord.workers(team.scope)] == entries


@pytest.mark.parametrize(
    "change", ["node.enabled=false", "node.nodeSelector.pool=agents", "cluster=other"]
)
def test_an_upgrade_that_would_strand_pods_is_refused(killcord, change):
    with pytest.raises(AssertionError, match="uninstall first"):
        killcord.helm("upgrade", *ON_ETCD, f"--set={change}")


@pytest.mark.parametrize(
    "options",
    [[], [*ON_ETCD, "--set=etcd.prefix=/other"], ["--set=etcd.urls={http://127.0.0.1:2379}"]],
)
def test_an_upgrade_to_another_store_is_refused(killcord, options):
    with pytest.raises(AssertionError, match=r"another store.* -n killcord --cascade"):
        killcord.helm("upgrade", "--reset-values", *options)


@pytest.mark.long
def test_a_pause_outlasts_an_upgrade(killcord, team):
    team.deployment("agent", 2)
    team.wait_for_effects(count=2)
    killcord("pause", team.scope)
    with team.silent(then_seconds=2):
        killcord.kubectl("rollout", "restart", "daemonset/killcord-node", "-n", "killcord")
        killcord.settle()
    killcord("resume", team.scope, "--yes")
    team.wait_for_effects(count=2)
    assert [len(team.runs(pod)) for pod in team.pods()] == [1, 1]


@pytest.mark.long
def test_an_outage_of_the_api_server_holds_nobody_and_delays_no_stop(cluster, killcord, team):
    team.deployment("agent", 2)
    team.wait_for_effects(count=2)
    cluster.on("control", "systemctl", "stop", "kube-apiserver")
    try:
        with killcord.holding_nobody():
            time.sleep(60)
        team.wait_for_effects(count=2)
        killcord("stop", team.scope)
        with team.silent():
            pass
    finally:
        cluster.on("control", "systemctl", "start", "kube-apiserver")
        until(lambda: cluster.kubectl("get", "--raw", "/readyz"), "the API server is back")
    killcord("resume", team.scope, "--yes")
    team.wait_for_effects(count=2)
