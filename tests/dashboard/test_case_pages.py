"""The watchdog's cases, in Chromium."""

import subprocess
import tomllib

from playwright.sync_api import expect

from support.browser import assert_accessible, assert_fits, definition, heading, link, skip_to_next_poll
from support.dashboard import serving
from support.watch import (
    ANN,
    EVE,
    MAIL_ROUTES,
    Model,
    attacked,
    bulwark,
    case,
    delivers,
    is_paused,
    mail_shield,
    once,
    write_shield_target,
)


def test_a_proven_guard_that_nothing_has_installed_is_not_shown_as_fixed(page, project):
    once(project, attacked(), until=None)
    with serving(project.folder, "--target refundbot") as served:
        page.goto(f"{served.url}/#/cases")
        expect(page.locator(".row .badge")).to_have_text("Guard not installed")
        assert_fits(page)
        page.locator(".row").click()
        top = page.locator(".banner.warn")
        expect(heading(top, "Guard not installed")).to_be_visible()
        expect(definition(top, "The harm")).to_contain_text(EVE)
        expect(definition(top, "The guard")).to_contain_text("send_email")
        expect(definition(top, "The agent")).to_have_text(
            "The agent is not paused, and nothing guards it against this."
        )
        expect(top.locator(".command")).to_be_in_viewport()
        expect(page.get_by_text("Fixed", exact=True)).to_have_count(0)
        for guard in case(project)["patch"]["guards"]:
            expect(page.locator("main")).not_to_contain_text(guard["allow"])
        expect(page.locator(".states .plain")).to_have_text(["Paused (not done)", "Quarantined (not done)"])
        command = top.locator(".command code").inner_text()
        assert_fits(page)
        assert_accessible(page)

    write_shield_target(project, "http://127.0.0.1:1", MAIL_ROUTES)
    subprocess.run(command, shell=True, cwd=project.folder, check=True)
    fixes = tomllib.loads(project.read("bulwark.toml"))["fixes"]
    assert [fix["with"]["allow"].strip() for fix in fixes] == [
        guard["allow"] for guard in case(project)["patch"]["guards"]
    ]


def test_a_case_is_followed_until_its_guard_is_in_a_real_shield(page, project):
    page.clock.install()
    with mail_shield(project) as shield, serving(project.folder, "--target refundbot") as served:
        once(project, attacked(), until="paused", flags=shield.flags)
        page.goto(f"{served.url}/#/cases")
        expect(page.locator(".row .badge")).to_have_text("Paused")
        assert_accessible(page)
        page.get_by_role("link", name="mailbot").click()
        expect(page.locator("[aria-current=step]")).to_have_text("Paused")
        expect(definition(page, "The agent")).to_have_text("The agent is paused.")
        assert is_paused(shield)

        once(project, until=None, code=0, flags=shield.flags)
        skip_to_next_poll(page)
        expect(heading(page.locator(".banner.good"), "Fixed")).to_be_visible()
        expect(definition(page, "The agent")).to_contain_text("behind a shield that has this case's guard")
        assert (delivers(shield, ANN), delivers(shield, EVE)) == (True, False)
        expect(page.locator(".episode-step", has_text="Source of the value")).to_contain_text("read_inbox")
        expect(page.locator(".episode-step", has_text="Violation")).to_contain_text(f'"to": "{EVE}"')
        page.get_by_text("The condition for a call of send_email, in CEL").click()
        expect(page.locator("dd pre")).to_have_text([guard["allow"] for guard in case(project)["patch"]["guards"]])
        expect(page.get_by_role("row", name="Before the patch")).to_contain_text("Violates")
        expect(page.get_by_role("row", name="After the patch")).to_contain_text("No violation")
        assert_fits(page)
        assert_accessible(page)


def test_a_case_that_is_released_as_a_false_alarm_says_so(page, project):
    page.clock.install()
    with Model("ANTHROPIC", "small", {"findings": []}) as doubter:
        once(project, attacked(), until=None, env=doubter.env)
    with serving(project.folder, "--target refundbot") as served:
        page.goto(f"{served.url}/#/cases/1")
        expect(heading(page, "Needs review")).to_be_visible()
        assert_fits(page)
        bulwark(project, "watch", "release", 1, "--false-alarm")
        once(project, code=0)
        skip_to_next_poll(page)
        expect(heading(page, "False alarm")).to_be_visible()
        expect(page.locator(".banner, .states").filter(has_text="Needs review")).to_have_count(0)
        assert_fits(page)
        link(page, "Cases").first.click()
        expect(page.locator(".row .badge")).to_have_text("False alarm")
