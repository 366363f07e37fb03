import os

from playwright.sync_api import expect
from support import ROOT, accepts, eventually, free_address, killcord_command

PHONE = {"width": 360, "height": 568}


def sign_in(page, view="fleet", token=None, url=None):
    page.goto(f"{url or os.environ['KILLCORD_URL']}/#/{view}")
    page.get_by_label("Token").fill(f" {token or os.environ['KILLCORD_TOKEN']} ")
    page.keyboard.press("Enter")
    expect(page.locator("#link")).to_contain_text("Live at epoch")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, *names):
    for name in names:
        button(page, name).click()


def visit(page, view):
    page.get_by_label("Views").get_by_role("link", name=view, exact=True).click()


def state(page):
    return page.locator("#verdict").get_by_role("status")


def review_resume(page, scope, reason=""):
    press(page, f"Resume {scope}…")
    page.get_by_label("Why is it safe now?").fill(reason)
    page.get_by_label("To confirm, type").fill(scope)


class Provider:
    """The real oidc-provider, set up as the issuer `people`, whose group `ops` are operators."""

    def __init__(self, processes, console_url, tls=()):
        address = free_address()
        self.url = "{}://{}:{}".format("https" if tls else "http", *address)
        script = ROOT / "target/node/provider.mjs"
        self.process = processes.start("node", script, self.url, f"{console_url}/", *tls)
        eventually(lambda: accepts(address))
        self.set_up()

    def set_up(self):
        killcord_command("issuer", "set", "people", "--url", self.url, "--client-id", "killcord")
        self.map_group("ops", "--role", "operator")

    def map_group(self, name, *flags):
        claim = ["--issuer", "people", "--claim", f"groups={name}"]
        killcord_command("token", "create", name, *claim, *flags)

    def answer(self, page, login):
        page.get_by_placeholder("Enter any login").fill(login)
        page.get_by_placeholder("and password").fill("any")
        press(page, "Sign-in", "Continue")

    def sign_in(self, page, login):
        page.get_by_role("button", name="Sign in with").click()
        self.answer(page, login)
