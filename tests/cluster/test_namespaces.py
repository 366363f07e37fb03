import pytest
from hosts import until


def test_running_pods_are_observed_then_guarded_then_let_go(killcord, namespace):
    team = namespace(guard=None)
    team.deployment("agent", 2)
    team.wait_for_effects(count=2)

    def modes():
        return [it.get("mode", "enforce") for it in killcord.workers(team.scope)]

    with killcord.holding_nobody():
        assert "Warning" not in team.label("observe")
        until(lambda: modes() == ["observe"] * 2, "they are observed")
        killcord("pause", team.scope, status=4)
        team.wait_for_effects(count=2)
        killcord("resume", team.scope, "--yes")
        assert "until their node's agent adopts them" in team.label("enforce")
        until(lambda: modes() == ["enforce"] * 2, "they are guarded")

    killcord("pause", team.scope)
    with team.silent(then_seconds=3):
        assert "even under a stop or a pause" in team.label(None)
    killcord("resume", team.scope, "--yes")
    team.wait_for_workers(0)
    team.wait_for_effects(count=2)
    assert [len(team.runs(pod)) for pod in team.pods()] == [1, 1]


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("default", "Enforce", "enforce or observe"),
        ("kube-system", "enforce", "never guarded"),
        ("killcord", "observe", "never guarded"),
    ],
)
def test_a_label_that_would_guard_nothing_is_refused(killcord, name, value, why):
    with pytest.raises(AssertionError, match=why):
        killcord.kubectl("label", "namespace", name, f"killcord/guard={value}")


def test_a_mistyped_annotation_is_refused(team):
    with pytest.raises(AssertionError, match="killcord/scopes"):
        team.pod("work", "n1", {"annotations": {"killcord/scopes": "tenant/*"}})


def test_a_guarded_pod_is_refused_a_scope_that_a_stop_would_miss(team):
    team.pod("bare", "n1")
    team.pod("scoped", "n1", {"annotations": {"killcord/scopes": "tenant/a"}})
    for pod in team.pods():
        team.kubectl("annotate", "pod", pod, "note=any")
        with pytest.raises(AssertionError, match="keeps its scopes"):
            team.kubectl("annotate", "--overwrite", "pod", pod, "killcord/scopes=tenant/b")


def test_the_gate_meets_the_strictest_pod_security_standard(team):
    team.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=restricted")
    context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec = team.spec(script="sleep 600", securityContext=context, volumeMounts=[])
    spec["volumes"] = []
    spec["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    team.create("Pod", "strict", spec=spec)
    team.kubectl("wait", "--for=condition=Ready", "pod/strict", "--timeout=90s")
    team.wait_for_workers(1)


def test_the_controllers_are_spread_and_run_as_an_ordinary_user(cluster, killcord):
    for node in ["n1", "n2"]:
        for pid in killcord.process(node, "/usr/bin/killcord serve .*").split() or [None]:
            assert cluster.on(node, "ps", "-o", "uid=", "-p", pid).strip() == "65532"
    command = [
        "exec",
        "-n",
        "killcord",
        "killcord-0",
        "-c",
        "trust",
        "--",
        "killcord",
        "token",
        "list",
    ]
    assert "nodes@main" in killcord.kubectl(*command)
