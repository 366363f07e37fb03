"""Signing in with a real OpenID provider, and resumes that take two people."""

import json
import os
import re
import secrets
import subprocess
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from balancer import certificate, start_etcd, start_haproxy
from browsing import Provider, button, press, review_resume, sign_in, state
from playwright.sync_api import expect
from support import KILLCORD, eventually, free_address, killcord_command

import killcord


@pytest.fixture
def provider(processes):
    return Provider(processes, os.environ["KILLCORD_URL"])


@pytest.fixture
def login(page, provider, processes):
    """Signs in by the device flow, and gives the environment of that person's terminal."""

    def login(who, status=0):
        env = {**os.environ, "XDG_DATA_HOME": str(processes.folder / who)}
        del env["KILLCORD_TOKEN"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = processes.start(KILLCORD, "login", env=env, **pipes)
        tab = page.context.browser.new_page()
        tab.goto(command.stderr.readline().split()[-1])
        expect(tab.locator("body")).to_contain_text(command.stderr.readline().split()[-1])
        press(tab, "Continue")
        provider.answer(tab, who)
        said = "".join(command.communicate(timeout=60))
        assert command.returncode == status, said
        assert "kc_" not in said
        return env if status == 0 else said

    return login


def test_two_people_resume_one_in_a_terminal_and_one_in_the_console(
    page, provider, login, worker, token, processes
):
    effects, ana = worker("w", "prod/billing/a"), login("ana+ops")
    killcord_command("rule", "set", "prod/billing")
    epoch = json.loads(killcord_command("pause", "prod", "--json", env=ana))["epoch"]
    resume = ["resume", "prod", "--yes", "--reason", "mended"]
    assert "Give a reason" in killcord_command(*resume[:3], status=8, env=ana)
    for _ in range(2):
        assert "second person" in killcord_command(*resume, status=8, env=ana)
    assert "counts as nobody" in killcord_command(*resume, status=8)
    script = {"Authorization": f"Bearer {token('operator')}"}
    url, body = os.environ["KILLCORD_URL"], {"epochs": [epoch], "reason": "x"}
    assert httpx.post(f"{url}/v1/resumes", json=body, headers=script).status_code == 409
    killcord_command("rule", "remove", "prod/billing")
    killcord_command(*resume, status=8, env=ana)
    effects.assert_still()

    page.goto(f"{url}/#/stops/{epoch}")
    provider.sign_in(page, "ben+ops")
    expect(page.locator("#who")).to_contain_text("ben@example.com (operator)")
    expect(page.locator("#verdict")).to_contain_text(re.compile("asked for by ana@.*mended"))
    assert "code=" not in page.url
    review_resume(page, "prod", "I agree")
    press(page, "Approve and resume")
    expect(state(page)).to_have_text("↺ lifted")
    effects.assert_growing()
    said = "as ana@example.com asked, by ben@example.com, signed in (claims to be console)"
    assert said in killcord_command("log")
    receipt = json.loads(killcord_command("receipt", "--epoch", epoch, "--json"))
    assert said in receipt["lifted_by"]
    assert receipt["by"] == "ana@example.com"
    assert receipt["person"] == {"issuer": provider.url, "subject": "ana+ops"}

    # With the provider down, both can still stop, in a new tab too, and so can a token.
    processes.kill(provider.process)
    tab = page.context.new_page()
    tab.goto(f"{url}/#/fleet")
    press(tab, "Stop prod…")
    tab.get_by_label("Lock: it takes two").check()
    press(tab, "Stop work")
    expect(state(tab)).to_have_text("✓ stopped")
    effects.assert_still()
    review_resume(tab, "prod", "sure")
    press(tab, "Ask for approval")
    expect(tab.locator("#verdict")).to_contain_text("waiting for a second person")
    killcord_command("stop", "dev", "--allow-unmatched", env=ana)
    killcord_command("stop", "dev", "--allow-unmatched")
    assert "Tokens still work" in killcord_command("login", status=1)

    killcord_command("logout", env=ana)
    press(tab, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    eventually(lambda: "@example.com" not in killcord_command("token", "list"))
    page.get_by_role("button", name="Sign in with").click()
    expect(page.locator("#sign-in-error")).to_contain_text("Tokens still work")


def test_groups_give_roles_and_scopes_and_nothing_else_does(page, provider, login):
    url = os.environ["KILLCORD_URL"]
    provider.map_group("billing", "--role", "stopper", "--scope", "prod/billing")
    assert '["sales"]' in login("cy+sales", status=1)

    # An answer from the provider that this tab did not ask for is not taken.
    with page.expect_request(re.compile("code_challenge=")) as asked:
        page.goto(url)
        page.get_by_role("button", name="Sign in with").click()
    assert parse_qs(urlsplit(asked.value.url).query)["code_challenge_method"] == ["S256"]
    page.goto(f"{url}/?code=planted&state=other")
    expect(page.locator("#sign-in-error")).to_contain_text("not begun here")

    provider.sign_in(page, "di+billing")
    expect(page.locator("#who")).to_have_text("di@example.com (stopper on prod/billing)")
    killcord_command("token", "revoke", "billing")
    expect(page.locator("#sign-in-error")).to_contain_text("has been revoked")


def test_a_code_is_of_no_use_without_its_verifier(page, provider):
    url = os.environ["KILLCORD_URL"]
    back = {"redirect_uri": f"{url}/"}
    own, other = (httpx.post(f"{url}/v1/sign-on/start", json=back).json() for _ in range(2))
    page.goto(own["url"])
    with page.expect_request(re.compile("[?&]code=")) as returned:
        provider.answer(page, "ana+ops")
    [code] = parse_qs(urlsplit(returned.value.url).query)["code"]
    finish = [{**back, "code": code, "secret": it["secret"]} for it in (other, own, own)]
    replies = [httpx.post(f"{url}/v1/sign-on/finish", json=body) for body in finish]
    assert [reply.status_code for reply in replies] == [403, 200, 403]


def test_without_sign_on_an_admin_overrides_on_the_record(page, operator, worker, token):
    effects = worker("w", "prod/a")
    assert "two people" in killcord_command("pause", "prod", "--lock")
    with pytest.raises(PermissionError, match="two people"):
        operator.resume("prod")
    as_operator = {**os.environ, "KILLCORD_TOKEN": token("operator")}
    override = ["resume", "prod", "--yes", "--override", "--reason", "alone tonight"]
    assert "may not override" in killcord_command(*override, status=1, env=as_operator)
    effects.assert_still()
    killcord_command(*override)
    effects.assert_growing()
    assert "overriding the need for two people, by admin" in killcord_command("log")

    killcord_command("pause", "prod", "--lock")
    sign_in(page, "stops")
    review_resume(page, "prod", "still alone")
    expect(button(page, "Ask for approval")).to_be_disabled()
    page.get_by_label("Override").check()
    press(page, "Override and resume")
    effects.assert_growing()


def test_setting_up_again_changes_nothing(operator, provider):
    def set_up():
        provider.set_up()
        killcord_command("rule", "set", " Prod ")
        terms = ["--scope", "tools", "--limit", "5", "--per", "1h", "--then", "notify"]
        killcord_command("budget", "set", "emails", *terms)
        return operator.status()["epoch"]

    assert set_up() == set_up()
    plain = ["issuer", "set", "people", "--url", "http://idp.invalid", "--client-id", "x"]
    assert "https://" in killcord_command(*plain, status=1)


def test_three_controllers_over_tls_with_one_dying(page, processes, worker, monkeypatch):
    """The shipped HAProxy configuration is in front, and the provider has TLS too."""
    host, _ = free_address()
    cert, key = certificate(processes.folder, host)
    etcd = start_etcd(processes, host)

    secret = secrets.token_hex()
    for name, value in {"ADMIN_TOKEN": secret, "TOKEN": secret, "CA_FILE": cert}.items():
        monkeypatch.setenv(f"KILLCORD_{name}", str(value))
    controllers, addresses = [], [f"{host}:{port}" for port in (7201, 7202, 7203)]
    for address in addresses:
        serve = ["serve", "--etcd", etcd, "--listen", address, "--tls-cert", cert, "--tls-key", key]
        env = {**os.environ, "SSL_CERT_FILE": str(cert)}
        controllers.append(processes.start(KILLCORD, *serve, env=env, stdout=subprocess.PIPE))
        # Its port is open before it has a ledger.
        assert "listening" in controllers[-1].stdout.readline()
    front = start_haproxy(processes, host, addresses)
    monkeypatch.setenv("KILLCORD_URL", front)
    provider = Provider(processes, front, (cert, key))
    effects = worker("w", "prod/a", f"https://{host}:7203")

    page.goto(f"{front}/#/fleet")
    provider.sign_in(page, "ana+ops")
    press(page, "Stop prod…")
    expect(page.locator("#preview li")).to_have_count(1)

    def take_the_stop_and_die(route):
        direct = route.request.url.replace(":7127", ":7201")
        assert route.fetch(url=direct).ok
        processes.kill(controllers[0])
        route.abort()

    page.route("**/v1/stops", take_the_stop_and_die, times=1)
    press(page, "Stop work")
    expect(state(page)).to_have_text("✓ stopped")
    effects.assert_still()
    assert killcord.Client().status()["stops_total"] == 1
    review_resume(page, "prod")
    press(page, "Resume work")
    expect(state(page)).to_have_text("↺ lifted")
    expect(page.locator("#link")).to_contain_text("Live")
