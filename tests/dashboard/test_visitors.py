"""The dashboard's token, odd links, and what strangers see of a public dashboard."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from support.browser import assert_accessible, assert_fits, button, heading, link, run_in
from support.dashboard import DOUBLE_REFUND, ENDLESS, copy_bench, serving


def test_a_token_comes_from_the_form_or_the_address(page, project):
    token = "correct+horse/battery="
    copy_bench(project.folder)
    with serving(project.folder, env={"BULWARK_SERVE_TOKEN": token}) as guarded:
        page.goto(f"{guarded.url}/#/runs")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That token was refused.")
        assert_accessible(page)
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(heading(page, "No runs yet")).to_be_visible()

        page.evaluate("sessionStorage.clear()")
        page.goto("about:blank")
        page.goto(f"{guarded.url}/#token={token}")
        expect(page).to_have_url(f"{guarded.url}/#/")
        page.reload()
        page.get_by_label("Trials per fault").fill("5")
        button(page, "Attack").click()
        expect(heading(page, "Did not hold")).to_be_visible()
    page.get_by_role("link", name="Cases").click()
    expect(heading(page, "No connection")).to_be_visible()


@pytest.mark.parametrize(("token", "reason"), [("", "empty"), ("  ", "empty"), ("pässword", "ASCII")])
def test_a_token_that_cannot_work_is_refused_at_the_start(project, token, reason):
    refused = project.run("serve --target refundbot --port 0", 2, env={"BULWARK_SERVE_TOKEN": token})
    assert "BULWARK_SERVE_TOKEN" in refused.stderr and reason in refused.stderr


@pytest.mark.parametrize("token", ["100%", "50%25 off"])
def test_a_link_with_a_percent_sign_works(page, project, token):
    copy_bench(project.folder)
    with serving(project.folder, env={"BULWARK_SERVE_TOKEN": token}) as guarded:
        page.goto(guarded.url)
        page.get_by_label("Token").fill("pässword€")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That token was refused.")
        for written in (token, quote(token)):
            page.evaluate("sessionStorage.clear()")
            page.goto("about:blank")
            page.goto(f"{guarded.url}/#token={written}")
            expect(button(page, "Attack")).to_be_visible()
            expect(page).to_have_url(f"{guarded.url}/#/")
        for address in ("runs/100%", "cases/%zz"):
            page.goto(f"{guarded.url}/#/{address}")
            expect(page.locator(".blank")).to_contain_text(f"There is no such {address.split('s/')[0]}")


def test_a_busy_public_dashboard_shows_a_recording(page, project):
    copy_bench(project.folder)
    with serving(project.folder, f"--public --max-trials {ENDLESS}") as public:
        recorded = public.finish(target="bench", trials=5)["id"]
        page.goto(public.url)
        page.get_by_label("Trials per fault").fill(str(ENDLESS))
        button(page, "Attack").click()
        own = run_in(page)
        page.go_back()
        button(page, "Attack").click()
        expect(heading(page, "This is a recording")).to_be_visible()
        assert run_in(page) == f"{recorded}?recorded=1"

        page.goto(f"{public.url}/#/runs/{own}")
        page.reload()
        button(page, "Cancel").click()
        expect(heading(page, "Cancelled")).to_be_visible()


def test_a_stranger_sees_no_control_or_hint_that_is_for_the_owner(page, project):
    def assert_nothing_for_the_owner():
        expect(page.locator(".command")).to_have_count(0)
        expect(link(page, "Cases")).to_have_count(0)
        # A document, such as a pull request's body, may mention a command in passing.
        around = page.inner_text("body").replace("".join(page.locator("article").all_inner_texts()), "")
        assert re.findall(r".*(?:\bbulwark [a-z]+|BULWARK_| --[a-z]).*", around) == []
        expect(page.locator("body")).not_to_contain_text(".bulwark")
        assert_fits(page)

    copy_bench(project.folder)
    with serving(project.folder, f"--public --max-trials {ENDLESS}") as public:
        page.goto(f"{public.url}/#/runs")
        expect(heading(page, "No runs yet")).to_be_visible()
        assert_nothing_for_the_owner()
        link(page, "Attack a target").click()
        expect(button(page, "Attack")).to_be_visible()
        expect(page.get_by_label("Fixer")).to_have_count(0)
        assert_nothing_for_the_owner()

        theirs = public.start(target="bench", trials=ENDLESS)
        button(page, "Attack").click()
        expect(page.get_by_role("alert")).to_contain_text("busy")
        assert_nothing_for_the_owner()
        page.get_by_role("alert").get_by_role("link").click()
        expect(page.locator(".tally")).to_be_visible()
        expect(button(page, "Cancel")).to_have_count(0)
        public.cancel(theirs["id"], ticket=theirs["ticket"])

        run = public.finish(target="bench", command="fix", trials=5, slo=0.5)
        trial = f"fault={DOUBLE_REFUND}&index=0"
        views = {"": "bench", f"/trial?{trial}": DOUBLE_REFUND} | {f"/file/{path}": path for path in run["files"]}
        for view, title in views.items():
            page.goto(f"{public.url}/#/runs/{run['id']}{view}")
            expect(page.locator("h1")).to_have_text(title)
            assert_nothing_for_the_owner()
