"""Work handed to another system. A stop is `stopped` only once the hook has cancelled it."""

import subprocess

import killcord
import killcord.testing

cluster: dict[str, subprocess.Popen[bytes]] = {}


def cancel_job() -> None:
    # It may be called twice, and before the job exists.
    if job := cluster.get("train-1"):
        job.kill()
        job.wait()


with killcord.testing.controller() as operator, killcord.connect("prod/training") as guard:
    with guard.grant().action("train-1", cancel=cancel_job) as action:
        cluster["train-1"] = subprocess.Popen(["sleep", "60"])
        action.detach()  # action.end() would say that the job has finished by itself

    verdict = operator.stop("prod/training", reason="the loss has diverged")
    print(verdict["state"], "and the job exited with", cluster["train-1"].returncode)
