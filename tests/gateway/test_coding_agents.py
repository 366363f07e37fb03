"""The recipe for coding agents, as its page has it."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support import KILLCORD, ROOT

AGENT = """#!/bin/sh
id -un; env
for _ in $(seq 100); do
    curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" -d '{call}' "$ANTHROPIC_BASE_URL/v1/echo"
    sleep 0.3
done
"""


def test_the_budget_ends_an_agent_that_has_no_secret_but_its_own(gateway, upstream):
    once, each_job = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/coding-agents.md").read_text(), re.S
    )
    url = gateway("--upstream", upstream.url, "--upstream-key-env", "REAL_KEY").url
    # The mock sends this back as its reply.
    call = json.dumps({"model": "m", "usage": {"input_tokens": 2_000_000}})
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "coding-agent").write_text(AGENT.format(call=call))
        Path(folder, "coding-agent").chmod(0o755)
        path = f"{folder}:{Path(KILLCORD).parent}:{os.environ['PATH']}"
        variables = {"PATH": path, "GATEWAY_URL": url, "JOB_ID": "7", "DEPLOY_KEY": "a-secret"}
        given = [f"{name}={value}" for name, value in variables.items()]
        as_root = [] if os.geteuid() == 0 else ["sudo", "--preserve-env"]
        script = f'{once}echo "$RUNNER_TOKEN"\n{each_job}'
        job = subprocess.run(
            [*as_root, "env", *given, "sh", "-ec", script],
            cwd=folder,
            capture_output=True,
            text=True,
        )
    assert job.returncode == 77, job
    before, environment = job.stdout.split("\nnobody\n")
    runners_token = before.splitlines()[-1]
    assert runners_token not in environment and "a-secret" not in environment
    assert len(upstream.requests) == 3
