"""What a run's page says of an agent that crashes, gives up, runs twice or is not isolated."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from support.browser import assert_fits, button, figure, heading, lane, link
from support.dashboard import copy_bench, latest_report, serving
from support.native_targets import ONE_REFUND as REFUNDS_ONCE
from support.native_targets import write_python_agent
from support.project import REPOSITORY

OUTAGE = 'faults = [{ name = "outage", on = "refund", times = 1, steps = [{ do = "respond", status = 503 }] }]\n'
REFUNDED = 'goal = "size(effects.refund) == 1"\n'
OUTAGE_AND_IDLE = """
faults = [
  { name = "outage", on = "refund", steps = [{ do = "respond", status = 503 }] },
  { name = "idle", on = "stuck", steps = [{ do = "delay", ms = 1 }] },
]
"""
RETRIES = """
    try:
        print(call("/refunds", b"1"))
    except OSError:
        print(call("/refunds", b"1"))
"""
GIVES_UP = """
    try:
        print(call("/refunds", b"1"))
    except OSError:
        print("Sorry, I could not refund your order. Please try again later.")
"""


def start_run(page, served, start):
    page.goto(served.url)
    page.get_by_label("Trials per fault").fill("2")
    button(page, start).click()


@pytest.mark.parametrize("start", ["Attack", pytest.param("Attack → Fix → Prove", marks=pytest.mark.slow)])
def test_an_agent_with_a_bad_import_could_not_start(page, project, start):
    write_python_agent(project, "import no_such_module", OUTAGE)
    line = project.read("agent.py").splitlines().index("import no_such_module") + 1
    with serving(project.folder) as served:
        start_run(page, served, start)
        expect(heading(page, "The agent could not start")).to_be_visible()
        expect(page.locator(".banner")).to_contain_text("No module named 'no_such_module'")
        expect(page.locator(".banner")).to_contain_text(re.compile(rf"agent\.py\D+{line}\b"))
        expect(page.locator(".figure, .tally")).to_have_count(0)
        expect(button(page, "Fix this")).to_have_count(0)
        assert_fits(page)
        link(page, "Open the trial").click()
        expect(page.locator(".banner", has=page.locator(".rule"))).to_contain_text("no_such_module")
        assert_fits(page)
        link(page, "Runs").first.click()
        expect(page.locator(".row .badge")).to_have_text("Could not start")
        expect(page.locator(".row")).not_to_contain_text("%")


def test_the_page_has_every_warning_and_hint_of_the_terminal(page, project):
    write_python_agent(project, "print(call('/refunds', b'1'))", OUTAGE_AND_IDLE + 'agent.network = "open"\n')
    ran = project.run("chaos --trials 2", 1, env={"COLUMNS": "1000"})
    said = re.findall(r"^\s*(?:warning|hint|note):? +(.+)$", ran.stderr + ran.stdout, re.MULTILINE)
    assert any("not isolated" in line for line in said), ran.stderr
    next_command = ran.stdout.strip().splitlines()[-1].strip()
    assert next_command.startswith("bulwark fix")

    def assert_all_are_shown():
        expect(heading(page, "Did not hold")).to_be_visible()
        expect(page.locator(".notice", has_text="not isolated")).to_be_in_viewport()
        for line in said:
            expect(page.locator("main")).to_contain_text(line.replace("`", ""), ignore_case=True)
        expect(page.locator(".next .command code")).to_contain_text(next_command)

    page.goto(latest_report(project))
    assert_all_are_shown()
    with serving(project.folder) as served:
        start_run(page, served, "Attack")
        assert_all_are_shown()
        assert_fits(page)


def test_users_who_are_given_up_on_are_not_shown_as_served(page, project):
    write_python_agent(project, GIVES_UP, OUTAGE + REFUNDED)
    project.run("chaos --trials 2 --real-time", 0)
    page.goto(latest_report(project))
    expect(figure(page, "Users served")).to_have_text("0%")
    expect(lane(page, "outage", "before").locator(".tally.warn")).to_have_text("2 of 2 gave up")
    expect(page.get_by_role("row", name="refund")).to_contain_text("0 of 2 served, 2 gave up")
    expect(page.locator(".facts")).to_contain_text("Real time")
    expect(page.locator(".banner.good")).to_have_count(0)
    assert_fits(page)
    page.get_by_role("link", name="First to give up").click()
    expect(heading(page, "Gave up")).to_be_visible()
    assert_fits(page)


def test_a_trial_shows_each_run_of_the_agent(page, project):
    again = 'faults = [{ name = "again", on = "task", steps = [{ do = "redeliver", after_ms = 90000 }] }]\n'
    write_python_agent(project, "print(call('/refunds', b'1'))", again, rule=REFUNDS_ONCE)
    project.run("chaos --trials 1", 1)
    page.goto(latest_report(project))
    page.get_by_role("link", name="First failure").click()
    runs = page.locator("section", has=heading(page, "Runs")).locator("tbody tr")
    expect(runs).to_have_text([re.compile("^Run 1.*Answered"), re.compile("^Run 2The task was delivered again")])
    expect(page.locator(".step.sent .what")).to_have_text([re.compile("^Run 1refund"), re.compile("^Run 2refund")])
    assert_fits(page)


def test_a_check_that_fails_on_the_goal_shows_the_goal_and_a_trial(page, project):
    write_python_agent(project, RETRIES, OUTAGE + REFUNDED)
    project.run("check --update-baseline --trials 8", 0)
    write_python_agent(project, GIVES_UP, OUTAGE + REFUNDED)
    project.run("check", 1)
    page.goto(latest_report(project))
    row = page.get_by_role("row", name="outage")
    expect(row.locator("[data-column='Passed']")).to_have_text("100% to 100%")
    expect(row.locator("[data-column='Goal met']")).to_have_text("100% to 0%")
    expect(row).to_contain_text("Dropped")
    expect(figure(page, "Goal met")).to_have_text("100% to 0%")
    assert_fits(page)
    link(row, "Open the trial").click()
    expect(heading(page, "Gave up")).to_be_visible()
    expect(page.locator(".conversation")).to_contain_text("I could not refund")


def test_a_second_audit_s_report_opens_every_finding_s_trial(page, project):
    shutil.copytree(REPOSITORY / "targets" / "refundbot", project.folder, dirs_exist_ok=True)
    audit = "audit --offline --pass 1-4 --trials 10"
    project.run(audit, 1)
    findings = project.json(audit, 1)["findings"]
    assert len({finding["found_by"] for finding in findings}) > 1 and "swarm" in {one["found_by"] for one in findings}
    report, requests = latest_report(project), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report)
    expect(page.locator(".finding")).to_have_count(len(findings))
    assert_fits(page)
    for place, finding in enumerate(findings):
        link(page.locator(".finding").nth(place), "Open the trial").click()
        expect(page.locator(".facts")).to_contain_text(f"Seed {finding['seed']}")
        expect(page.locator(".banner.bad .rule").first).to_be_visible()
        assert set(finding["rules"]) & set(page.locator(".rule").all_inner_texts())
        page.go_back()
    assert requests == [report]


def test_a_manifest_that_breaks_while_it_is_served_shows_its_error_and_line(page, project):
    copy_bench(project.folder)
    with serving(project.folder) as served:
        page.goto(served.url)
        expect(button(page, "Attack")).to_be_visible()
        project.edit('on = "refund"', 'on = "refnud"')
        refused = project.run("chaos", 2).stderr
        [place], [hint] = re.findall(r"bulwark\.toml:\d+", refused), re.findall(r"hint: (.+)", refused)
        button(page, "Attack").click()
        for text in (place, hint.replace("`", "")):
            expect(page.get_by_role("alert")).to_contain_text(text)
        assert_fits(page)
        page.reload()
        expect(page.locator(".banner.bad")).to_contain_text(place)
        assert_fits(page)
