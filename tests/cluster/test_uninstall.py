import os
import time

import pytest
from hosts import until
from installed import LEASE, ON_ETCD, Namespace


@pytest.mark.long
def test_an_uninstall_lets_no_pod_go_while_a_node_is_cut_off(cluster, killcord, team):
    team.pod("reachable", "n1")
    team.wait_for_effects()
    cluster.cut("n2")
    try:
        with pytest.raises(AssertionError):
            killcord.helm("uninstall", "--timeout=60s")
        assert "n2" in killcord.kubectl("logs", "-n", "killcord", "job/killcord-release")
    finally:
        cluster.heal("n2")
    killcord("pause", team.scope)
    with team.silent():
        cluster.call("helm", "rollback", "killcord", "1", "-n", "killcord", "--wait")
        killcord.settle()
    killcord("resume", team.scope, "--yes")
    team.wait_for_effects()


@pytest.mark.parametrize("stops", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_uninstall_leaves_no_pod_frozen(killcord, namespace, stops):
    if stops:
        authority = killcord.ca
        killcord.install(*ON_ETCD)
        assert killcord.ca == authority
    team = namespace()
    team.deployment("running", 2)
    team.deployment("held", 2)
    team.wait_for_effects(count=4)
    killcord("stop" if stops else "pause", f"{team.scope}/held")

    killcord.helm("uninstall")
    time.sleep(LEASE)
    assert not killcord.frozen()
    assert not killcord.keeper("n1") and not killcord.keeper("n2")
    team.pod("later", "n1")
    team.wait_for_effects(count=5)


@pytest.mark.long
def test_a_trial_keeps_its_ledger_on_a_volume(cluster, killcord):
    folder = cluster.state / "volume"
    folder.mkdir()
    # Unlike other volumes, a host's folder is not handed to the pod's group.
    os.chown(folder, 65532, 65532)
    team = Namespace(killcord, "trial")
    volume = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(folder)},
    }
    team.create("PersistentVolume", "ledger", spec=volume)
    killcord.install()
    killcord.helm("upgrade", "--dry-run=server")
    team.pod("work", "n2")
    team.wait_for_effects()

    killcord("stop", team.scope)
    with team.silent():
        killcord.kubectl("delete", "pod/killcord-0", "-n", "killcord")
        until(lambda: killcord("check", "--scope", team.scope, status=77), "the controller is back")
    killcord("resume", team.scope, "--yes")
    team.wait_for_effects()
