"""Prints the figures of docs/kubernetes.md. `scripts/cluster measure` runs it."""

import re
import statistics
import subprocess
import time

from hosts import Cluster, until
from installed import ON_ETCD, Killcord, Namespace

ROUNDS = 3
CUT_SECONDS = 60
PODS = 100


def ways_to_stop(killcord, plain, guarded, name):
    """Gives each way a pod on `n2` that ignores SIGTERM, and has Kubernetes's usual grace."""

    def pod(team, suffix):
        spec = {**team.spec("n2"), "terminationGracePeriodSeconds": 30}
        team.deployment(name + suffix, 1, spec)
        team.wait_for_effects(name + suffix)
        return team.pods(name + suffix)[0]

    deleted, forced, scaled = pod(plain, "-a"), pod(plain, "-b"), pod(plain, "-c")
    stopped = pod(guarded, "-d")
    stop = killcord.command("stop", f"{guarded.scope}/{name}-d", "--timeout=1s")
    environment = killcord.cluster.environment | killcord.environment
    return [
        (
            "killcord stop",
            guarded,
            stopped,
            lambda: subprocess.run(stop, env=environment, capture_output=True),
        ),
        (
            "kubectl delete",
            plain,
            deleted,
            lambda: plain.kubectl("delete", "pod", deleted, "--wait=false"),
        ),
        (
            "kubectl delete --force",
            plain,
            forced,
            lambda: plain.kubectl("delete", "pod", forced, "--force", "--grace-period=0"),
        ),
        (
            "kubectl scale",
            plain,
            scaled,
            lambda: plain.kubectl("scale", f"deploy/{name}-c", "--replicas=0"),
        ),
    ]


def compare(killcord, plain, guarded, name, is_cut):
    """From the start of each command to its pod's last effect, in seconds."""
    ways, started = ways_to_stop(killcord, plain, guarded, name), {}
    if is_cut:
        killcord.cluster.cut("n2")
    for way, _, _, command in ways:
        started[way] = time.time()
        command()
    time.sleep(CUT_SECONDS if is_cut else 35)
    took = {way: team.last_effect(pod) - started[way] for way, team, pod, _ in ways}
    killcord.cluster.heal("n2")
    for team in [plain, guarded]:
        team.kubectl("delete", "deployments", "--all")
        team.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
    return took


def cost(killcord, team):
    cluster = killcord.cluster
    team.deployment("idle", PODS, team.spec("n1", script="exec sleep 100000"))
    team.kubectl("rollout", "status", "deployment/idle")
    until(lambda: len(killcord.workers(team.scope)) == PODS, "all have joined")
    time.sleep(10)
    pids = {"agent": killcord.agent("n1"), "keeper": killcord.keeper("n1")}

    def nanoseconds(pid):
        lines = cluster.on("n1", "sh", "-c", f"cat /proc/{pid}/task/*/schedstat").splitlines()
        return sum(int(line.split()[0]) for line in lines)

    before = {name: nanoseconds(pid) for name, pid in pids.items()}
    time.sleep(60)
    for name, pid in pids.items():
        share = (nanoseconds(pid) - before[name]) / 60e9
        status = cluster.on("n1", "cat", f"/proc/{pid}/status")
        peak, own = (
            int(re.search(rf"{it}:\s+(\d+)", status)[1]) / 1024 for it in ["VmHWM", "RssAnon"]
        )
        print(f"{name}: {share:.2%} of a core, {peak:.1f} MiB at most, {own:.1f} MiB its own")
    for verb in ["pause", "stop"]:
        print(killcord(verb, team.scope).stdout, end="", flush=True)
        if verb == "pause":
            killcord("resume", team.scope, "--yes")


def main():
    with Cluster() as cluster:
        killcord = Killcord(cluster)
        killcord.install(*ON_ETCD)
        plain, guarded = Namespace(killcord, "plain", None), Namespace(killcord, "guarded")
        rounds = [compare(killcord, plain, guarded, f"r{it}", False) for it in range(ROUNDS)]
        cut = compare(killcord, plain, guarded, "cut", True)
        for way in cut:
            times = [it[way] for it in rounds]
            reachable = f"{statistics.median(times):.3f} s, at most {max(times):.3f}"
            print(f"{way}: {reachable}; cut off: {cut[way]:.1f} s", flush=True)
        cost(killcord, Namespace(killcord, "many"))


if __name__ == "__main__":
    main()
