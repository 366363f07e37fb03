"""The console's views, and what it shows to whom."""

import json
import os
import re
import signal
import subprocess
import sys

from browsing import PHONE, button, press, review_resume, sign_in, state, visit
from playwright.sync_api import expect
from support import KILLCORD, accepts, eventually, free_address, killcord_command

import killcord


def test_an_incident_from_signing_in_to_resuming(page, operator, worker, cable, token, tmp_path):
    secret, asked = token("operator"), []
    page.on("request", lambda request: asked.append(request.url))
    sign_in(page, token=secret)
    reached = worker("reached", "prod/billing/a")
    cut_off = worker("cut-off", "prod/billing/b", cable.url)
    neighbour = worker("neighbour", "prod/search/c")
    expect(page.locator("#totals")).to_contain_text("3 workers")

    press(page, "Stop prod/billing…")
    expect(page.locator("#preview li")).to_contain_text(["reached", "cut-off"])
    late = worker("late", "prod/billing/c")
    expect(page.locator("#preview li")).to_contain_text(["reached", "cut-off", "late"])
    assert operator.status()["stops"] == []
    cable.cut()
    page.get_by_label("Reason").fill("wrong invoices")
    expect(button(page, "Stop work")).to_be_enabled()
    page.keyboard.press("Enter")

    verdict = page.locator("#verdict")
    expect(state(page)).to_contain_text("fenced")
    page.reload()
    expect(verdict.get_by_role("listitem")).to_contain_text([re.compile("lapsed.*cut-off.*dead")])
    expect(button(page, "Forget cut-off…")).to_have_count(0)
    for effects in reached, cut_off, late:
        effects.assert_still()
    cable.mend()
    expect(state(page)).to_have_text("✓ stopped")
    neighbour.assert_growing()
    with page.expect_download() as download:
        press(page, "Download receipt")
    download.value.save_as(tmp_path / "receipt.json")
    assert "3 of 3 workers confirmed" in killcord_command("verify", tmp_path / "receipt.json")

    press(page, "Resume prod/billing…")
    expect(page.locator("#afterwards")).to_contain_text("new work may start")
    expect(button(page, "Resume work")).to_be_disabled()
    page.get_by_label("To confirm, type").fill("prod/billing")
    press(page, "Resume work")
    expect(state(page)).to_have_text("↺ lifted")
    expect(verdict.locator(".green")).to_have_count(0)
    visit(page, "Log")
    expect(page.locator("#log li").first).to_contain_text(re.compile(r"stop \d+ on prod/billing"))
    expect(page.locator("#log")).to_contain_text("by the token operator (claims to be console)")
    expect(page.locator("#log")).not_to_contain_text("stopped")
    killcord_command("check", "--scope", "prod/billing/a")
    own = os.environ["KILLCORD_URL"]
    assert all(url.startswith(own) and secret not in url for url in asked)


def test_only_what_a_token_may_do_is_offered(page, operator, worker, token):
    worker("inside", "prod/billing/a")
    worker("outside", "prod/search/b")
    operator.pause("prod")
    operator.pause("prod/billing/a")
    offered = page.get_by_role("button", name=re.compile("^(Stop|Resume|Review|Set|Run) "))
    sign_in(page, token=token("operator", "--scope", "prod/billing"))
    expect(page.locator("#who")).to_contain_text("limited to prod/billing")
    expect(button(page, "Stop prod/billing…")).to_be_visible()
    expect(button(page, "Stop the worker inside…")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text(re.compile("everything|outside"))
    expect(button(page, "Stop prod…")).to_have_count(0)
    visit(page, "In force")
    expect(page.locator("#in-force li")).to_have_count(2)
    expect(offered).to_have_text(["Review stop…", "Resume…"])
    expect(button(page, "Resume prod/billing/a…")).to_be_visible()

    press(page, "Sign out")
    sign_in(page, token=token("viewer"))
    for view, shown in [("In force", "on prod"), ("Fleet", "outside"), ("Drills", "There is none")]:
        visit(page, view)
        expect(page.locator("main")).to_contain_text(shown)
        expect(offered).to_have_count(0)

    killcord_command("token", "revoke", "viewer")
    expect(page.locator("#sign-in-error")).to_contain_text("has been revoked")


def test_search_and_paging_reach_every_stop_and_record(page, operator):
    operator.pause("tenants/acme-corp", reason="oldest")
    for number in range(56):
        operator.stop(f"jobs/{number}")
    sign_in(page, "stops")
    rows, older = page.locator("#in-force li"), page.get_by_role("link", name="Older")
    for last in "on jobs/31", "on jobs/6":
        expect(rows.last).to_contain_text(last)
        older.click()
    expect(rows.last).to_contain_text("on tenants/acme-corp")
    for typed in " ACME", "tenants/acme-corp/run-7":
        page.get_by_label("Find a stop").fill(typed)
        expect(rows).to_contain_text(["oldest"])
    page.get_by_label("Find a stop").fill("nowhere")
    expect(page.locator("#in-force")).to_have_text("57 in force. None matches.")

    visit(page, "Log")
    older.click()
    expect(page.locator("#log")).to_contain_text("oldest")
    page.get_by_label("Find a record").fill("jobs/55")
    page.reload()
    expect(page.locator("#log li")).to_contain_text(["on jobs/55"])


def test_one_worker_is_found_and_stopped_by_its_name(page, worker):
    one, two, twin = (worker(name, "prod/shared") for name in ("agent-7", "agent 8", "twin"))
    sign_in(page)
    page.get_by_label("Find a worker").fill("AGENT-7")
    expect(page.locator("#workers li")).to_contain_text(["agent-7"])
    press(page, "Stop the worker agent-7…", "Stop work")
    expect(state(page)).to_have_text("✓ stopped")

    page.get_by_label("Scope or worker to stop").fill("agent 8")
    page.keyboard.press("Enter")
    press(page, "Stop just that worker…", "Stop work")
    expect(page.locator("#verdict")).to_contain_text(re.compile("worker agent 8.*✓ stopped"))
    one.assert_still()
    two.assert_still()
    twin.assert_growing()


def test_it_opens_on_the_runaway_and_a_budget_can_be_set(page, operator, processes):
    processes.python("""
        guard = killcord.connect("prod/mailer", watch=["tools", "tenants"], name="mailer")
        for number in range(100_000):
            tenant = "globex" if number % 20 == 0 else "acme"
            with guard.grant().derive("tools/email").derive(f"tenants/{tenant}").action("send"):
                effect(tenant)
            time.sleep(0.01)
    """)
    observer = killcord.connect("dev/new", name="newcomer", mode="observe")
    sign_in(page, "")
    tenants = page.locator(".card", has=page.get_by_role("heading", name="tenants"))
    expect(tenants.get_by_role("link")).to_have_text(["tenants/acme", "tenants/globex"])
    expect(button(page, "Stop the worker mailer…")).to_be_visible()

    visit(page, "Budgets")
    press(page, "Set a budget…")
    terms = {"Name": "emails", "Scope": "tools/email", "Limit": "100", "Per": "1mo"}
    for label, value in {**terms, "Counted for each child of": "tenants"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("At the limit").select_option("pause")
    press(page, "Set budget")
    expect(page.locator("#budgets li").first).to_contain_text(re.compile("acme.*100 of 100"))
    page.get_by_role("link", name="reached it").click()
    expect(state(page)).to_have_text("‖ paused")
    processes.effects.assert_still()
    press(page, "Resume tenants/acme…")
    expect(page.locator("#afterwards")).to_contain_text("work waits for the next window")
    press(page, "Cancel")

    page.get_by_role("link", name="1 observer").click()
    expect(page.locator("#workers li")).to_contain_text(["newcomer"])
    visit(page, "Drills")
    press(page, "Run a drill…", "Run drill")
    expect(state(page)).to_have_text("✓ all answered")
    visit(page, "Drills")
    expect(page.locator("#log li")).to_contain_text(["2 of 2 workers"])
    observer.close()


def test_markup_shows_as_text(page, operator, worker, cable):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    worker(markup, "prod/a", cable.url)
    sign_in(page)
    press(page, "Stop prod…")
    expect(page.locator("#preview")).to_contain_text(markup)
    cable.cut()
    page.get_by_label("Reason").fill(markup)
    press(page, "Stop work")
    expect(page.locator("#verdict li")).to_contain_text(markup)
    for view in "In force", "Fleet", "Log":
        visit(page, view)
        expect(page.locator("main")).to_contain_text(markup)
        expect(page.locator("main img, main b")).to_have_count(0)


def test_another_site_can_neither_frame_it_nor_stop(page, operator, processes):
    console, (host, port) = os.environ["KILLCORD_URL"], free_address()
    (processes.folder / "index.html").write_text(f'<iframe src="{console}/"></iframe>')
    processes.start(sys.executable, "-m", "http.server", "--bind", host, port)
    eventually(lambda: accepts((host, port)))
    sign_in(page)
    with page.expect_event("requestfailed", lambda it: it.url == f"{console}/") as framed:
        page.goto(f"http://{host}:{port}/")
    assert framed.value.failure == "net::ERR_BLOCKED_BY_RESPONSE"
    with page.expect_response(f"{console}/v1/stops") as refused:
        page.evaluate(
            """url => fetch(url, {method: "POST", mode: "no-cors", credentials: "include",
                                  body: '{"all": true}'}).catch(() => {})""",
            f"{console}/v1/stops",
        )
    assert refused.value.status == 401
    assert operator.status()["stops"] == []


def test_it_is_whole_on_a_small_phone_and_works_by_keyboard(page, operator, worker, guard):
    effects = worker("w" * 150, "prod/" + "a" * 150)
    operator.pause("tenants/a-customer-with-a-long-name", reason="x" * 300)
    page.set_viewport_size(PHONE)
    sign_in(page)
    for view, shown in [("Fleet", "www"), ("Log", "xxx"), ("In force", "xxx")]:
        visit(page, view)
        expect(page.locator("main")).to_contain_text(shown)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.locator("#in-force .grows").bounding_box()["width"] > 160

    page.locator("#scope").focus()
    page.keyboard.type("Prod \n")
    expect(button(page, "Stop work")).to_be_enabled()
    expect(page.locator("#preview")).to_contain_text("www")
    expect(button(page, "Stop work")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Enter")
    expect(state(page)).to_have_text("✓ stopped")
    effects.assert_still()
    review_resume(page, "prod")
    expect(button(page, "Resume work")).to_be_in_viewport(ratio=1)


def test_ten_thousand_workers_make_a_small_page(page, operator, processes):
    processes.python("""
        import resource
        from concurrent.futures import ThreadPoolExecutor
        resource.setrlimit(resource.RLIMIT_NOFILE, (11_000, 11_000))
        join = lambda n: killcord.connect(f"prod/{n}", name=f"w{n}", lease=60, timeout=60)
        guards = list(ThreadPoolExecutor(50).map(join, range(10_000)))
        time.sleep(300)
    """)
    sign_in(page, "stops")
    expect(page.locator("#totals")).to_contain_text("10,000 workers")
    visit(page, "Fleet")
    page.get_by_label("Find a worker").fill("w9876")
    expect(button(page, "Stop the worker w9876…")).to_be_visible()
    page.get_by_label("Find a worker").fill("")
    press(page, "Stop everything…")
    expect(page.locator("#preview")).to_contain_text("10,000 workers")
    assert page.locator("*").count() < 5000
    press(page, "Stop work")
    expect(page.locator("#verdict")).to_contain_text("10,000 of 10,000 workers confirmed")
    assert page.locator("*").count() < 5000


def test_the_demo_keeps_a_fleet_for_the_console(page, processes):
    folder = processes.folder / "tmp"
    folder.mkdir()
    env = {**os.environ, "TMPDIR": str(folder)}
    demo = processes.start(KILLCORD, "demo", "--keep", "--json", stdout=subprocess.PIPE, env=env)
    page.goto(json.loads(demo.stdout.readline())["console"])
    expect(page.locator("#totals")).to_contain_text("50 workers")
    assert "token" not in page.url
    demo.send_signal(signal.SIGINT)
    assert demo.wait() == 0
    expect(page.locator("#trouble")).to_contain_text("Lost the controller")
    assert list(folder.iterdir()) == []
