"""Installs each file that `scripts/release` built, away from the checkout, and stops something."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
FILES = REPOSITORY / "target/release-files"
OLDEST = REPOSITORY / "target/release-tools/oldest"

# It has only loopback, and all that runs in it ends with its first process.
ENTER = """
    ip link set lo up
    mount --rbind /dev "$0/dev"
    mount -t proc proc "$0/proc"
    mount --bind -o ro "$1" "$0$1"
    chroot=$(command -v chroot)
    exec env -i HOME=/root PATH="/usr/local/bin:$1/bin" "$chroot" "$0" "$1/bin/bash" -ec "$2"
"""
APART = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"]

# The example must print until the stop, and nothing after it.
STOP_THE_EXAMPLE = """
    nap() { python -c "import time; time.sleep($1)"; }
    killcord serve --listen 127.0.0.1:7117 &
    for _ in {1..300}; do killcord status && break; nap 0.1; done
    EXAMPLE >effects &
    for _ in {1..300}; do [[ -s effects ]] && break; nap 0.1; done
    killcord stop prod/billing
    before=$(<effects)
    nap 2
    [[ $before == *sending* && $(<effects) == "$before" ]]
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def built(pattern):
    [file] = FILES.glob(pattern)
    return file


def readme_example(language):
    return re.search(f"```{language}\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]


@pytest.fixture
def root(tmp_path):
    """An old glibc, with conda-forge's bash, Python and Node, and the release in /files."""
    root = tmp_path / "root"
    shutil.copytree(next(OLDEST.glob("*-conda-linux-gnu/sysroot")), root, symlinks=True)
    for folder in "dev", "proc", "tmp", "root", "bin", "usr/local/bin", str(OLDEST)[1:]:
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "bin/sh").symlink_to(OLDEST / "bin/bash")
    shutil.copytree(FILES, root / "files")
    return root


def inside(root, script):
    return run(*APART, "sh", "-ec", ENTER, root, OLDEST, f"cd; {script}", timeout=100)


def test_the_root_is_as_old_as_is_claimed_and_has_no_rust(root):
    said = inside(root, """python -c 'import os; print(os.confstr("CS_GNU_LIBC_VERSION"))'
                           command -v cargo rustc cc || echo none""")  # fmt: skip
    assert said.split() == ["glibc", "2.28", "none"]


def test_the_checksums_cover_every_file():
    checked = run("sha256sum", "--check", built("SHA256SUMS-*"), cwd=FILES)
    assert checked.count(": OK") == len(list(FILES.iterdir())) - 1


def test_the_bill_of_materials_has_what_is_shipped_and_no_more():
    names = {it["name"] for it in json.loads(built("*-cli.cdx.json").read_text())["components"]}
    assert {"redb", "aws-lc-sys", "kube", "preact"} <= names and not {"pyo3", "proptest"} & names


def test_the_executable_is_static_and_its_demo_passes(root):
    run("tar", "-xzf", built("*-linux-*.tar.gz"), "-C", root / "usr/local/bin", "killcord")
    assert "INTERP" not in run("readelf", "--program-headers", root / "usr/local/bin/killcord")
    assert json.loads(inside(root, "killcord demo --json"))["passed"]


def test_the_executable_finds_names_without_loading_the_hosts_modules(root):
    run("tar", "-xzf", built("*-linux-*.tar.gz"), "-C", root / "usr/local/bin", "killcord")
    (root / "etc").mkdir(exist_ok=True)
    (root / "etc/nsswitch.conf").write_text("hosts: db [UNAVAIL=return]\npasswd: compat\n")
    (root / "etc/hosts").write_text("127.0.0.1 controller\n")
    (root / "etc/passwd").write_text("agent:x:1234:1234::/:/bin/sh\n")
    said = inside(root, """
        export KILLCORD_ADMIN_TOKEN=secret KILLCORD_TOKEN=secret KILLCORD_URL=controller:7117
        killcord serve --listen 127.0.0.1:7117 >&2 &
        for _ in {1..3000}; do killcord status >&2 && break; done
        killcord run --scope a --user agent -- /bin/sh -c 'echo $UID'""")  # fmt: skip
    assert said.split() == ["1234"]


def test_the_wheel_runs_the_readmes_example(root):
    wheel = built(f"*-cp310-abi3-manylinux_2_28_{platform.machine()}.whl")
    (root / "root/agent.py").write_text(readme_example("python"))
    install = f"""python -m venv venv; PATH=~/venv/bin:$PATH
                  pip install --quiet --no-index /files/{wheel.name}"""
    inside(root, install + STOP_THE_EXAMPLE.replace("EXAMPLE", "python -u agent.py"))


def test_the_npm_package_runs_the_readmes_example(root):
    (root / "root/agent.mjs").write_text(readme_example("js"))
    install = f"""node {OLDEST}/bin/npm install --offline /files/{built("*-npm-*").name}
                  PATH=~/node_modules/.bin:$PATH"""
    inside(root, install + STOP_THE_EXAMPLE.replace("EXAMPLE", "node agent.mjs"))


def test_the_image_serves_and_takes_a_stop(tmp_path):
    layers = ["--root", tmp_path / "layers", "--runroot", tmp_path / "run"]
    buildah = ["buildah", *layers, "--storage-driver", "vfs"]
    container = run(*buildah, "from", "--quiet", f"docker-archive:{built('*-image-*')}").strip()
    (tmp_path / "data").mkdir()
    (tmp_path / "data").chmod(0o777)
    url = "127.78.0.1:7117"
    variables = ["KILLCORD_ADMIN_TOKEN=secret", "KILLCORD_TOKEN=secret", f"KILLCORD_URL={url}"]
    options = [f"--volume={tmp_path}/data:/data", *(f"--env={it}" for it in variables)]
    killcord = [*buildah, "run", "--isolation=chroot", *options, container, "/usr/bin/killcord"]
    serve = [*killcord, "serve", "--data", "/data/ledger", "--listen", url]
    with subprocess.Popen(
        ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *serve]
    ) as it:
        try:
            for _ in range(100):
                if subprocess.run([*killcord, "status"], capture_output=True).returncode == 0:
                    break
                time.sleep(0.2)
            run(*killcord, "stop", "prod", "--allow-unmatched")
            assert subprocess.run([*killcord, "check", "--scope", "prod/a"]).returncode == 77
        finally:
            os.kill(it.pid, signal.SIGKILL)


def test_the_chart_renders_with_the_image():
    """`RELEASE=1 scripts/cluster` installs these two files on a cluster."""
    rendered = run("helm", "template", built("*-chart.tgz"), "--set", "image=example/killcord:1")
    assert "kind: DaemonSet" in rendered and "example/killcord:1" in rendered
