import os

import pytest
from playwright.sync_api import expect, sync_playwright
from support import KILLCORD, LEASE, Effects, killcord_command

expect.set_options(timeout=45_000)


@pytest.fixture
def worker(processes):
    """Starts a supervised loop, and gives its effects."""

    def start(name, scope, url=None, flags=(), first=":", lease=LEASE):
        effects = Effects(processes.folder / f"effects{len(processes.started)}")
        loop = f"{first}; while :; do echo >>{effects.path}; sleep 0.02; done"
        env = {**os.environ, "KILLCORD_URL": url or os.environ["KILLCORD_URL"]}
        options = ["--name", name, "--scope", scope, "--lease", f"{lease}s", *flags]
        processes.start(KILLCORD, "run", *options, "--", "sh", "-c", loop, env=env)
        effects.assert_growing()
        return effects

    return start


@pytest.fixture
def token(operator):
    return lambda role, *flags: killcord_command("token", "create", role, "--role", role, *flags)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        # The provider's own pages name a font on the internet.
        only_loopback = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
        ]
        browser = playwright.chromium.launch(
            executable_path="/usr/bin/chromium", args=only_loopback
        )
        page, errors = browser.new_context(has_touch=True, ignore_https_errors=True).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
        assert errors == []
