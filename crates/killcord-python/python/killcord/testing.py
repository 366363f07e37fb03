"""A real controller to throw away, for testing how your own code takes a stop."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from unittest import mock

from killcord import Client, Error, _joining

__all__ = ["controller"]


@contextlib.contextmanager
def controller() -> Iterator[Client]:
    """Starts a controller, and points this process's environment at it until the block ends.

    Gives an admin's client. With pytest, the fixture `killcord_controller` is the same.
    """
    if (executable := _joining.executable()) is None:
        raise Error("the `killcord` command was not installed with this package")
    # A test must never reach the fleet that its shell was pointed at.
    others = {name: value for name, value in os.environ.items() if not name.startswith("KILLCORD_")}
    token = secrets.token_hex(32)
    with (
        tempfile.TemporaryDirectory(prefix="killcord-") as folder,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [executable, "serve", "--json", "--data", folder, "--listen", "127.0.0.1:0"],
            env={**others, "KILLCORD_ADMIN_TOKEN": token},
            stdout=subprocess.PIPE,
            stderr=log,
        ) as serve,
    ):
        try:
            if not (serve.stdout and (started := serve.stdout.readline())):
                log.seek(0)
                raise Error(f"the controller did not start: {log.read()}")
            own = {"KILLCORD_URL": json.loads(started)["url"], "KILLCORD_TOKEN": token}
            with mock.patch.dict(os.environ, others | own, clear=True):
                yield Client()
        finally:
            serve.kill()
