import os
import re
import subprocess
import sys

import pytest
from support import ROOT, eventually

EXAMPLES = {
    "agent.py": "stopped at epoch",
    "async_tool.py": "stopped at epoch",
    "batch_job.py": "stopped and the job exited with -9",
}


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_each_example(operator, processes, example):
    process = processes.start(sys.executable, ROOT / "examples" / example, stdout=subprocess.PIPE)
    said = process.stdout.readline()
    if said.startswith("sent"):
        assert operator.stop("prod/billing")["state"] == "stopped"
    assert EXAMPLES[example] in said + process.stdout.read()
    assert process.wait() == 0


def test_the_wheel_alone_runs_the_readme_and_the_demo(operator, processes, tmp_path):
    (wheel,) = (ROOT / "target/wheel").glob("killcord-*-cp310-abi3-*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "fresh"], check=True)
    python = tmp_path / "fresh/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-index", wheel],
        check=True,
    )

    (tmp_path / "readme.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    )
    agent = processes.start(
        python, "-u", "readme.py", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    eventually(agent.stdout.readline)
    assert operator.stop("prod/billing")["state"] == "stopped"
    assert "killcord.Stopped" in agent.communicate()[1]
    assert (
        processes.start(python.with_name("killcord"), "demo", env={"PATH": os.defpath}).wait() == 0
    )
