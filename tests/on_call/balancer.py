"""What stands around a deployment's controllers: a certificate, etcd and HAProxy."""

import subprocess

from support import ROOT, accepts, eventually


def certificate(folder, host):
    cert, key = folder / "killcord.pem", folder / "killcord.pem.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = [f"subjectAltName=IP:{host}", "basicConstraints=CA:FALSE"]
    options = ["-keyout", key, "-out", cert, *(it for name in names for it in ("-addext", name))]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    return cert, key


def start_etcd(processes, host):
    # Below the range from which the kernel hands ports out.
    etcd, peer = f"http://{host}:2379", f"http://{host}:2380"
    listen = f"--listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer}"
    cluster = f"--initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
    processes.start("etcd", *listen.split(), *cluster.split(), stderr=subprocess.DEVNULL)
    eventually(lambda: accepts((host, 2379)))
    return etcd


def start_haproxy(processes, host, controllers):
    """Gives the operators' URL."""
    shipped = (ROOT / "deploy/haproxy.cfg").read_text().replace("bind :", f"bind {host}:")
    config = shipped.replace("/etc/killcord/ca", "killcord").replace("/etc/killcord/", "")
    for number, address in enumerate(controllers, 1):
        config = config.replace(f"killcord-{number}.internal:7117", address)
    (processes.folder / "haproxy.cfg").write_text(config)
    with (processes.folder / "haproxy.log").open("w") as log:
        processes.start("haproxy", "-db", "-f", "haproxy.cfg", stderr=log)
    eventually(lambda: accepts((host, 7127)))
    return f"https://{host}:7127"
