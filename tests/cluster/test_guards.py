"""Guards inside pods. The image's own gateway stands for any program that links the library."""

from hosts import until


def start_guard(killcord, team, name, node):
    token = {"serviceAccountToken": {"path": "token", "audience": "killcord"}}
    settings = {
        "KILLCORD_URL": killcord.environment["KILLCORD_URL"],
        "KILLCORD_TLS_NAME": killcord.environment["KILLCORD_TLS_NAME"],
        "KILLCORD_CA_FILE": "/killcord/ca.crt",
        "KILLCORD_TOKEN_FILE": "/killcord/token",
    }
    container = {
        "name": "guard",
        "image": "localhost/killcord:test",
        "args": [
            "gateway",
            f"--name={name}",
            f"--scope={team.name}",
            "--upstream=http://127.0.0.1:9",
        ],
        "env": [{"name": name, "value": value} for name, value in settings.items()],
        "volumeMounts": [{"name": "killcord", "mountPath": "/killcord"}],
    }
    sources = [token, {"configMap": {"name": "killcord-ca"}}]
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "killcord", "projected": {"sources": sources}}],
    }
    team.create("Pod", name, spec=spec)


def test_guards_join_without_a_secret_and_dead_pods_leave_no_entry(killcord, namespace):
    team = namespace(guard=None)
    team.create("ConfigMap", "killcord-ca", data={"ca.crt": killcord.ca})
    rule = ["--issuer=main", f"--claim=kubernetes.io/namespace={team.name}"]
    killcord("token", "create", team.name, "--role=worker", f"--scope={team.name}", *rule)
    nodes = {"killed": "n1", "deleted": "n2", "hung": "n1"}
    for name, node in nodes.items():
        start_guard(killcord, team, name, node)

    def names():
        return {it["name"] for it in killcord.workers(team.name)}

    until(lambda: names() == set(nodes), "they join")
    # None of them can say its own goodbye.
    for name, node in nodes.items():
        pid = killcord.process(node, f".* gateway --name={name} .*")
        killcord.signal(node, "KILL" if name == "killed" else "STOP", pid)
    team.kubectl("delete", "pod/deleted")

    until(lambda: names() == {"hung"}, "the dead leave")
    assert "hung" in killcord("stop", team.name, status=3).stdout
