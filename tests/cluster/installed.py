"""The chart as it is shipped, an operator's commands, and workloads that leave effects."""

import base64
import contextlib
import json
import os
import subprocess
import threading
import time

from hosts import ETCD, REPOSITORY, WORK, until

LEASE = 5
CHART = os.environ.get("CHART", REPOSITORY / "deploy/helm/killcord")
ON_ETCD = ["--set", f"etcd.urls={{{ETCD}}}"]
# Each line names the run of the process that wrote it.
LOOP = (
    "trap '' TERM; run=$(cat /proc/sys/kernel/random/uuid);"
    "while :; do echo $run >>/effects/$NAME; usleep 50000; done"
)


class Killcord:
    def __init__(self, cluster):
        self.cluster = cluster
        self.kubectl = cluster.kubectl

    def helm(self, verb, *options):
        chart = [] if verb == "uninstall" else [CHART, "--set=image=localhost/killcord:test"]
        self.cluster.call("helm", verb, "killcord", *chart, "-n", "killcord", "--wait", *options)

    def install(self, *options):
        self.helm("install", "--create-namespace", *options)
        services = self.get("services", "-l", "app.kubernetes.io/component=controller")["items"]
        own = [it["spec"]["clusterIP"] for it in services if it["metadata"]["name"] != "killcord"]
        self.ca = self.secret("killcord-tls", "ca.crt")
        self.environment = {
            "KILLCORD_URL": ",".join(f"https://{address}:7117" for address in own),
            "KILLCORD_TLS_NAME": "killcord.killcord.svc",
            "KILLCORD_CA_FILE": str(self.cluster.write("killcord-ca.crt", self.ca)),
            "KILLCORD_TOKEN": self.secret("killcord-admin", "token"),
        }

    def get(self, *what, namespace="killcord"):
        return json.loads(self.kubectl("get", *what, "-n", namespace, "-o", "json"))

    def secret(self, name, key):
        return base64.b64decode(self.get("secret", name)["data"][key]).decode()

    def command(self, *words):
        """From the network of `n1`, which no test cuts off."""
        program = WORK / "build/image/usr/bin/killcord"
        return [*self.cluster.enter("n1", network_only=True), program, *words]

    def __call__(self, *words, status=0):
        environment = self.cluster.environment | self.environment
        done = subprocess.run(self.command(*words), env=environment, capture_output=True, text=True)
        assert done.returncode == status, f"{words}: {done.returncode} {done.stdout}{done.stderr}"
        return done

    def json(self, *words, status=0):
        return json.loads(self(*words, "--json", status=status).stdout)

    def workers(self, scope):
        return self.json("status", scope, "--limit=1000")["workers"]

    def process(self, node, pattern):
        """The id that the process has on its node, if there is one."""
        script = 'pgrep -fx "$IT" || true'
        return self.cluster.on(node, "env", f"IT={pattern}", "sh", "-c", script).strip()

    def agent(self, node):
        return self.process(node, "/usr/bin/killcord node .*")

    def keeper(self, node):
        return self.process(node, "killcord cluster keep")

    def signal(self, node, name, pid):
        self.cluster.on(node, "kill", f"-{name}", pid)

    def settle(self):
        for workload in [
            "daemonset/killcord-node",
            "statefulset/killcord",
            "deploy/killcord-webhook",
        ]:
            self.kubectl("rollout", "status", workload, "-n", "killcord")

    def frozen(self):
        """The pods that the kernel has been told to freeze."""
        found = set()
        for pattern in ["*/kubepods*/*pod*/cgroup.freeze", "*/kubepods*/*/*pod*/cgroup.freeze"]:
            with contextlib.suppress(OSError):
                found |= {it for it in self.cluster.cgroup.glob(pattern) if it.read_text() == "1\n"}
        return found

    @contextlib.contextmanager
    def holding_nobody(self):
        seen, done = set(), threading.Event()

        def look():
            while not done.wait(0.05):
                seen.update(self.frozen())

        looker = threading.Thread(target=look)
        looker.start()
        try:
            yield
        finally:
            done.set()
            looker.join()
        assert not seen


class Namespace:
    def __init__(self, killcord, name, guard="enforce"):
        self.killcord, self.name, self.scope = killcord, name, f"k8s/main/{name}"
        self.effects = killcord.cluster.state / "effects" / name
        self.effects.mkdir(parents=True)
        self.kubectl("create", "namespace", name)
        until(lambda: self.kubectl("get", "serviceaccount/default"), "it takes pods")
        if guard:
            self.label(guard)

    def kubectl(self, *words, **options):
        return self.killcord.kubectl("-n", self.name, *words, **options)

    def kubectl_with_warnings(self, *words, **options):
        command = ["sh", "-c", 'kubectl "$@" 2>&1', "sh", "-n", self.name, *words]
        return self.killcord.cluster.call(*command, **options)

    def label(self, guard):
        label = f"killcord/guard={guard}" if guard else "killcord/guard-"
        return self.kubectl_with_warnings("label", "--overwrite", "namespace", self.name, label)

    def create(self, kind, name, version="v1", metadata=None, **fields):
        metadata = {"name": name, **(metadata or {})}
        text = json.dumps({"apiVersion": version, "kind": kind, "metadata": metadata, **fields})
        return self.kubectl_with_warnings("create", "-f", "-", input=text)

    def spec(self, node=None, script=LOOP, **container):
        name = {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
        container = {
            "name": "work",
            "image": "localhost/busybox:test",
            "command": ["sh", "-c", script],
            "env": [name],
            "volumeMounts": [{"name": "effects", "mountPath": "/effects"}],
            **container,
        }
        return {
            "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [{"name": "effects", "hostPath": {"path": str(self.effects)}}],
        }

    def pod(self, name, node, metadata=None, **options):
        return self.create("Pod", name, metadata=metadata, spec=self.spec(node, **options))

    def deployment(self, name, replicas, spec=None):
        """Its pods are spread over the nodes."""
        labels = {"app": name}
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": labels},
        }
        spec = {**(spec or self.spec()), "topologySpreadConstraints": [spread]}
        template = {"metadata": {"labels": labels}, "spec": spec}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        self.create("Deployment", name, "apps/v1", spec=spec)

    def pods(self, prefix="", node=None):
        pods = self.killcord.get("pods", namespace=self.name)["items"]
        names = [
            it["metadata"]["name"] for it in pods if node in (None, it["spec"].get("nodeName"))
        ]
        return [name for name in names if name.startswith(prefix)]

    def sizes(self, prefix=""):
        return {it.name: it.stat().st_size for it in self.effects.glob(f"{prefix}*")}

    def runs(self, name):
        return set((self.effects / name).read_text().split())

    def last_effect(self, prefix):
        return max(it.stat().st_mtime for it in self.effects.glob(f"{prefix}*"))

    def wait_for_effects(self, prefix="", count=1):
        before = self.sizes(prefix)

        def have_grown():
            return sum(size > before.get(it, 0) for it, size in self.sizes(prefix).items()) >= count

        until(have_grown, f"{count} of {self.name}/{prefix} act", 150)

    def wait_for_workers(self, count, beneath=""):
        def have_joined():
            return len(self.killcord.workers(self.scope + beneath)) == count

        until(have_joined, f"{self.scope}{beneath} has {count} workers")

    @contextlib.contextmanager
    def silent(self, prefix="", then_seconds=1):
        before = self.sizes(prefix)
        yield
        time.sleep(then_seconds)
        assert self.sizes(prefix) == before

    def wait_for_silence(self, prefix):
        until(lambda: time.time() > self.last_effect(prefix) + 2, f"{prefix} falls silent", 60)
        return self.last_effect(prefix)
