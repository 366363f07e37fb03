"""The console says what is true now, on a bad link and under a hurried thumb."""

import re

from browsing import PHONE, button, press, review_resume, sign_in, state, visit
from playwright.sync_api import expect
from support import eventually, killcord_command


def test_a_resume_says_what_still_covers_the_work(page, operator, worker):
    effects = worker("w", "prod/billing/a")
    parent, child = operator.pause("prod"), operator.pause("prod/billing")
    sign_in(page, f"stops/{child['epoch']}")
    expect(state(page)).to_have_text("‖ paused")
    expect(page.locator("#verdict .green")).to_have_count(0)

    review_resume(page, "prod/billing")
    covered = re.compile(f"stays held.*Pause {parent['epoch']} on prod")
    expect(page.locator("#afterwards")).to_contain_text(covered)
    press(page, "Resume work")
    expect(state(page)).to_have_text("↺ lifted")
    expect(page.locator("#verdict")).to_contain_text(covered)
    effects.assert_still()

    operator.pause("tools/email")
    operator.resume("prod")
    expect(page.locator("#verdict")).to_contain_text("Others are in force elsewhere")
    operator.resume("tools/email")
    expect(page.locator("#verdict")).to_contain_text("its work goes on")
    effects.assert_growing()


def test_a_stop_that_matched_nothing_never_looks_like_success(page, worker):
    effects = worker("w", "prod/a")
    sign_in(page)
    for typed in "everything", "prdo":
        page.locator("#scope").fill(typed)
        page.keyboard.press("Enter")
        press(page, "Stop work")
        expect(page.locator("#verdict")).to_contain_text(re.compile(f"{typed}.*! matched nothing"))
        expect(page.locator(".green")).to_have_count(0)
    visit(page, "In force")
    expect(page.locator("#in-force")).to_contain_text("! matched nothing")
    for said in page.locator("body").inner_text(), killcord_command("status"):
        assert "matched nothing" in said
        assert not any(words in said for words in ("on everything", "✓ stopped", "stopped after"))
    effects.assert_growing()


def test_a_dead_worker_can_be_forgotten_and_the_verdict_says_on_whose_word(
    page, operator, worker, processes, cable
):
    worker("dead", "prod/a", cable.url)
    cable.cut()
    processes.kill(processes.started[-1])
    sign_in(page, f"stops/{operator.stop('prod')['epoch']}")
    eventually(lambda: operator.status()["workers"][0]["presence"] == "lost")
    press(page, "Forget dead…")
    page.get_by_label("It is dead").check()
    press(page, "Forget it")
    expect(state(page)).to_have_text("✓ stopped")
    expect(page.locator("#verdict")).to_contain_text("word that these are dead: dead")


def test_a_grace_is_shown_as_one_and_can_be_cut_short(page, worker):
    effects = worker("slow", "prod/a", flags=["--grace", "55s"], first="trap '' TERM")
    sign_in(page)
    press(page, "Stop prod…", "Stop work")
    expect(page.locator("#verdict li")).to_contain_text("in its grace of 55.0 s")
    effects.assert_growing()
    press(page, "Stop prod…")
    page.get_by_label("Now: kill at once").check()
    press(page, "Stop work")
    expect(page.locator("#verdict")).to_contain_text(re.compile("with no grace.*✓ stopped"))
    effects.assert_still()


def test_a_second_tap_confirms_nothing(page, operator, worker):
    effects = worker("w", "prod/a")
    page.set_viewport_size(PHONE)
    page.clock.install()
    sign_in(page)
    expect(button(page, "Stop prod…")).to_be_visible()
    # The page's time stands still, so the taps are quick however slow the machine is.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3)
    button(page, "Stop prod…").tap()
    expect(page.locator("#preview li")).to_have_count(1)
    for _ in range(4):
        box = button(page, "Stop work").bounding_box()
        page.touchscreen.tap(box["x"] + 10, box["y"] + 10)
        page.keyboard.press("Enter")
        page.clock.run_for(400)
    effects.assert_growing()
    assert operator.status()["stops"] == []
    page.clock.resume()
    button(page, "Stop work").tap()
    expect(state(page)).to_have_text("✓ stopped")


def test_it_is_usable_on_a_slow_link_and_marks_what_is_old(page, operator, worker, cable):
    effects, other = worker("a", "prod/a"), worker("b", "prod/b")
    sign_in(page, url=cable.url)
    cable.delay = 0.75
    press(page, "Stop prod/a…")
    expect(page.locator("#preview li")).to_have_count(1)
    press(page, "Stop work")
    expect(state(page)).to_have_text("✓ stopped")
    expect(page.locator("#link")).to_contain_text("Live")
    effects.assert_still()

    # Nothing can be read, and yet a stop gets through.
    cable.delay = 0
    page.route("**/v1/**", lambda it: it.abort() if it.request.method == "GET" else it.fallback())
    expect(page.locator("#trouble")).to_contain_text("Lost the controller")
    expect(page.locator(".old #verdict")).to_be_visible()
    expect(page.locator("main")).to_contain_text("Not live. This is how it was at")
    page.locator("#scope").fill("prod/b")
    page.keyboard.press("Enter")
    press(page, "Stop work")
    expect(page.locator("#verdict")).to_contain_text("on prod/b")
    eventually(lambda: operator.status()["stops"][0]["state"] == "stopped")
    other.assert_still()

    page.unroute("**/v1/**")
    expect(page.locator("#trouble")).to_have_count(0)
    cable.cut()
    expect(page.locator(".old #verdict")).to_be_visible()


def test_a_lost_reply_makes_one_stop_and_its_outcome_is_shown(page, operator, worker):
    effects = worker("w", "prod/a")
    sign_in(page)
    expect(button(page, "Stop prod…")).to_be_visible()

    def lose_reply(route):
        if route.request.method == "POST":
            route.fetch()
        route.abort()

    page.route("**/v1/**", lose_reply)
    press(page, "Stop prod…", "Stop work")
    failed = page.locator(".notice")
    expect(failed).to_contain_text("The stop on prod is not known to be committed")
    press(page, "Stop prod…", "Stop work")
    expect(failed).to_contain_text("Sending")
    page.reload()
    expect(failed).to_contain_text("not known to be committed")
    page.unroute("**/v1/**")
    expect(state(page)).to_have_text("✓ stopped")
    expect(failed).to_have_count(0)
    assert operator.status()["stops_total"] == 1
    effects.assert_still()
