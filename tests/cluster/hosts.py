"""A real Kubernetes cluster on this machine: a control plane and two nodes, with no route out.

Each host is a set of namespaces with systemd as its first process. The node `n1` uses the systemd
cgroup driver, and `n2` the cgroupfs one. Run as a program, this opens a shell beside a cluster.
"""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
WORK = REPOSITORY / "target/cluster"
ADDRESSES = {"control": "10.90.0.1", "n1": "10.90.0.11", "n2": "10.90.0.12"}
DRIVERS = {"n1": "systemd", "n2": "cgroupfs"}
POD_NETWORKS = {"n1": "10.91.1.0/24", "n2": "10.91.2.0/24"}
API = f"https://{ADDRESSES['control']}:6443"
ETCD = f"http://{ADDRESSES['control']}:2379"

# Settings of the kernel that are not a network namespace's own are the machine's, so no host may
# write them. The kubelet insists on a few, and gets plain files to write instead.
BOOT = """
set -e
mount -t proc proc /proc
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    echo 0 >$1/${setting##*/}
    mount --bind $1/${setting##*/} /proc/sys/$setting
done
umount --recursive /sys
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
for folder in var/lib var/log opt; do mkdir -p $1/$folder; mount --bind $1/$folder /$folder; done
for file in /dev/console /etc/machine-id; do
    touch $1/${file##*/}
    [ ! -e $file ] || mount --bind $1/${file##*/} $file
done
mount --make-rshared /
export container=killcord SYSTEMD_UNIT_PATH=$1/units SYSTEMD_GENERATOR_PATH=$1/none
exec /lib/systemd/systemd --unit=host.target --log-target=console --log-level=warning
"""

# On a machine that has cgroup v1 too, the v2 tree has no controllers to set limits with.
RUNC = """#!/bin/sh
for word; do
    if [ "$before" = --bundle ]; then
        limits='.linux.resources | .cpu, .memory, .pids, .unified, .hugepageLimits'
        spec=$(jq "del($limits)" "$word/config.json")
        printf %s "$spec" >"$word/config.json"
    fi
    before=$word
done
exec {runc} "$@"
"""


def run(*command, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def until(condition, what, seconds=90):
    """Returns the first true value. A failed assertion counts as false."""
    end, why = time.monotonic() + seconds, ""
    while time.monotonic() < end:
        try:
            if value := condition():
                return value
        except AssertionError as error:
            why = error
        time.sleep(0.25)
    raise TimeoutError(f"never: {what}. {why}")


def own_cgroup():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    tree = next(fields[1] for fields in mounts if fields[2] == "cgroup2")
    return Path(tree + Path("/proc/self/cgroup").read_text().split("0::")[1].strip())


def flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


class Cluster:
    """Its files and logs stay in `target/cluster/state` until the next one starts."""

    def __init__(self):
        self.state = WORK / "state"
        self.cgroup = own_cgroup() / f"killcord-cluster-{WORK.stat().st_ino}"
        self.first_processes = {}
        self.starters = []
        folders = [self.state / "bin", WORK / "conda/bin", WORK / "debian/usr/bin"]
        self.environment = {
            "PATH": ":".join([*map(str, folders), "/usr/sbin:/usr/bin:/sbin:/bin"]),
            "HOME": str(self.state),
            "KUBECONFIG": str(self.state / "admin.json"),
        }

    def __enter__(self):
        self.lock = os.open(WORK, os.O_RDONLY)
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A run that was killed has left its empty cgroups.
        self.remove()
        shutil.rmtree(self.state, ignore_errors=True)
        try:
            self.start()
        except BaseException:
            self.remove()
            raise
        return self

    def __exit__(self, *_):
        self.remove()

    def remove(self):
        if self.cgroup.exists():
            (self.cgroup / "cgroup.kill").write_text("1")
            events = self.cgroup / "cgroup.events"
            until(lambda: "populated 0" in events.read_text(), "the hosts end")
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                os.rmdir(folder)
        for starter in self.starters:
            starter.wait()

    def enter(self, host, *, network_only=False):
        kinds = "--net" if network_only else "--all"
        return ["nsenter", kinds, f"--target={self.first_processes[host]}"]

    def on(self, host, *command, **options):
        return run(*self.enter(host), *command, env=self.environment, **options)

    def call(self, *command, **options):
        """Runs one of this machine's commands on the control plane's network."""
        inside = self.enter("control", network_only=True)
        return run(*inside, *command, env=self.environment, **options)

    def kubectl(self, *words, **options):
        return self.call("kubectl", *words, **options)

    def cut(self, node):
        """Its packets vanish, and its link stays up."""
        self.call("ip", "link", "set", node, "nomaster")

    def heal(self, node):
        self.call("ip", "link", "set", node, "master", "lan")

    def write(self, name, content):
        path = self.state / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def start(self):
        runc = WORK / "conda/bin/runc"
        self.write("bin/runc", RUNC.replace("{runc}", str(runc))).chmod(0o755)
        for host in ADDRESSES:
            self.boot(host)
        self.connect()
        self.issue_certificates()
        self.start_api_server()
        for node in DRIVERS:
            self.start_runtime(node)
        until(lambda: self.kubectl("get", "--raw", "/readyz"), "the API server is ready")
        self.start_controllers()
        for node in DRIVERS:
            self.start_kubelet(node)
        nodes = [f"node/{node}" for node in DRIVERS]
        until(lambda: self.kubectl("wait", "--for=condition=Ready", *nodes), "the nodes are ready")
        until(lambda: self.kubectl("get", "serviceaccount/default"), "pods can be made")

    def boot(self, host):
        self.write(f"{host}/units/host.target", "[Unit]\nDefaultDependencies=no\n")
        # Every scope and slice names these.
        for target in ["shutdown", "sysinit", "basic"]:
            self.write(f"{host}/units/{target}.target", "[Unit]\n")
        cgroup = self.cgroup / host
        cgroup.mkdir(parents=True)
        # The host ends with this process, however that ends.
        unshare = ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child"]
        unshare += ["--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"]
        with open(self.state / host / "boot.log", "w") as log:
            starter = subprocess.Popen(
                [*unshare, "sh", "-c", BOOT, "boot", self.state / host],
                preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
                env=self.environment,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.starters.append(starter)
        children = Path(f"/proc/{starter.pid}/task/{starter.pid}/children")
        first = int(until(children.read_text, f"{host} starts"))
        # Until then, a command there could still reach the machine's own systemd.
        until(lambda: Path(f"/proc/{first}/comm").read_text() == "systemd\n", f"{host} boots", 20)
        self.first_processes[host] = first
        until(lambda: self.on(host, "systemctl", "is-active", "host.target"), f"{host} is up", 20)

    def connect(self):
        self.call("ip", "link", "add", "lan", "up", "type", "bridge")
        for host, address in ADDRESSES.items():
            link = "eth0" if host in DRIVERS else "lan"
            if host in DRIVERS:
                peer = ["peer", "eth0", "netns", self.first_processes[host]]
                self.call("ip", "link", "add", host, "up", "master", "lan", "type", "veth", *peer)
            commands = [
                "link set lo up",
                f"link set {link} up",
                f"addr add {address}/24 dev {link}",
            ]
            commands += [
                f"route add {network} via {ADDRESSES[node]}"
                for node, network in POD_NETWORKS.items()
                if node != host
            ]
            if host in DRIVERS:
                commands.append(f"route add default via {ADDRESSES['control']}")
                self.on(host, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
            self.on(host, "ip", "-batch", "-", input="\n".join(commands))

    def issue_certificates(self):
        def issue(name, subject, *options):
            key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
            files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
            run("openssl", "req", "-x509", *key, *files, "-subj", subject, *options, cwd=self.state)

        issue("ca", "/CN=cluster")
        names = ",".join(f"IP:{it}" for it in [*ADDRESSES.values(), "10.92.0.1"])
        signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", f"subjectAltName={names}"]
        subjects = {node: f"/O=system:nodes/CN=system:node:{node}" for node in DRIVERS}
        for name, subject in {"admin": "/O=system:masters/CN=admin", **subjects}.items():
            issue(name, subject, *signed, "-addext", "basicConstraints=CA:FALSE")
            user = {"client-certificate": f"{name}.crt", "client-key": f"{name}.key"}
            cluster = {"server": API, "certificate-authority": "ca.crt"}
            config = {
                "current-context": "it",
                "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
                "clusters": [{"name": "it", "cluster": cluster}],
                "users": [{"name": "it", "user": user}],
            }
            self.write(f"{name}.json", config)
        run("openssl", "genrsa", "-out", self.state / "accounts.key")

    def serve(self, host, program, *arguments, name=None):
        name = name or program
        path = shutil.which(program, path=self.environment["PATH"])
        unit = f"""
            [Unit]
            DefaultDependencies=no
            [Service]
            ExecStart={shlex.join(map(str, [path, *arguments]))}
            Environment=PATH={self.environment["PATH"]}
            WorkingDirectory={self.state}
            StandardOutput=append:{self.state / host / name}.log
            KillMode=process
            KillSignal=SIGKILL
            Delegate=yes
            TasksMax=infinity
        """
        self.write(f"{host}/units/{name}.service", unit)
        self.on(host, "systemctl", "start", name)

    def start_api_server(self):
        # Killcord's ledger has a prefix on this etcd too.
        urls = flags(listen_client_urls=ETCD, advertise_client_urls=ETCD)
        self.serve("control", "etcd", "--data-dir=/run/etcd", "--log-level=warn", *urls)
        options = flags(
            etcd_servers=ETCD,
            # The cache needs a newer etcd than Debian's may be.
            watch_cache="false",
            advertise_address=ADDRESSES["control"],
            service_cluster_ip_range="10.92.0.0/24",
            tls_cert_file="admin.crt",
            tls_private_key_file="admin.key",
            client_ca_file="ca.crt",
            kubelet_client_certificate="admin.crt",
            kubelet_client_key="admin.key",
            kubelet_preferred_address_types="InternalIP",
            authorization_mode="Node,RBAC",
            allow_privileged="true",
            # The control plane has no kube-proxy to reach a webhook through.
            enable_aggregator_routing="true",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file="accounts.key",
            service_account_signing_key_file="accounts.key",
        )
        self.serve("control", "kube-apiserver", *options)

    def start_controllers(self):
        common = flags(kubeconfig="admin.json", leader_elect="false", secure_port=0)
        own = flags(root_ca_file="ca.crt", flex_volume_plugin_dir="/run/plugins")
        self.serve("control", "kube-controller-manager", *common, *own)
        self.serve("control", "kube-scheduler", *common)

    def start_runtime(self, node):
        addresses = {
            "type": "host-local",
            "subnet": POD_NETWORKS[node],
            "routes": [{"dst": "0.0.0.0/0"}],
        }
        bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
        self.write(
            f"{node}/cni/pods.conflist",
            {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]},
        )
        config = f"""
            version = 2
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/busybox:test"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{bin_dir = "{WORK}/debian/usr/lib/cni", conf_dir = "{self.state / node}/cni"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options = {{SystemdCgroup = {json.dumps(DRIVERS[node] == "systemd")}}}
        """
        self.serve(node, "containerd", "--config", self.write(f"{node}/containerd.toml", config))
        load = ["ctr", "--namespace=k8s.io", "images", "import"]
        for image in WORK.glob("*.tar"):
            until(lambda image=image: self.on(node, *load, image), f"{node} loads {image.name}", 30)

    def start_kubelet(self, node):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": DRIVERS[node],
            "authentication": {"x509": {"clientCAFile": str(self.state / "ca.crt")}},
            "oomScoreAdj": 0,
            "failSwapOn": False,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "volumePluginDir": "/run/plugins",
        }
        options = flags(
            config=self.write(f"{node}/kubelet.json", config),
            kubeconfig=f"{node}.json",
            hostname_override=node,
            node_ip=ADDRESSES[node],
            node_labels=f"topology.kubernetes.io/zone=zone-{node}",
        )
        self.serve(node, "kubelet", *options)
        options = flags(
            kubeconfig="admin.json",
            hostname_override=node,
            proxy_mode="nftables",
            cluster_cidr="10.91.0.0/16",
            conntrack_max_per_core=0,
            oom_score_adj=0,
        )
        self.serve(node, "kube-proxy", *options)


def shell(command):
    with Cluster() as cluster, contextlib.suppress(KeyboardInterrupt):
        for host in ADDRESSES:
            script = f'#!/bin/sh\nexec {shlex.join(cluster.enter(host))} "$@"\n'
            cluster.write(f"bin/on-{host}", script).chmod(0o755)
        (cluster.state / "bin/killcord").symlink_to(WORK / "build/image/usr/bin/killcord")
        print("The image is localhost/killcord:test, and workloads can use localhost/busybox:test.")
        print(f"etcd is at {ETCD}. `on-n1 COMMAND` runs a command on a node.")
        print(
            "`ip link set n2 nomaster` cuts one off, and `ip link set n2 master lan` heals it.",
            flush=True,
        )
        inside = cluster.enter("control", network_only=True)
        subprocess.run([*inside, *(command or ["bash", "--norc"])], env=cluster.environment)


if __name__ == "__main__":
    shell(sys.argv[1:])
