"""The form that starts a run, and the list of runs."""

import re

from playwright.sync_api import expect

from support.browser import assert_fits, button, heading, lane, link, run_in
from support.dashboard import DOUBLE_REFUND, ENDLESS, copy_bench, serving
from support.model_servers import KEY, scripted
from support.project import Project


def test_the_form_keeps_its_settings_and_enter_starts_a_plain_attack(page, dashboard):
    settings = {"Trials per fault": "4", "Seed": "9", "Pass rate to prove": "0.5"}
    page.goto(dashboard.url)
    button(page, "None of the faults").click()
    page.get_by_role("checkbox", name=DOUBLE_REFUND).check()
    for name, value in settings.items():
        page.get_by_label(name).fill(value)
    page.keyboard.press("Enter")
    run = run_in(page)
    expect(page.locator(".banner")).to_be_visible()
    assert dashboard.get(f"runs/{run}")["command"] == "chaos"

    link(page, "Attack").click()
    page.reload()
    for name, value in settings.items():
        expect(page.get_by_label(name)).to_have_value(value)
    expect(page.get_by_role("checkbox", checked=True)).to_have_accessible_name(re.compile(f"^{DOUBLE_REFUND}"))
    assert_fits(page)
    page.get_by_role("radio", name="bench").check()
    page.reload()
    expect(page.get_by_role("radio", name="bench")).to_be_checked()


def test_a_finished_attack_offers_to_fix_what_it_found(page, dashboard):
    attack = dashboard.finish(target="bench", trials=4, seed=9)
    page.goto(f"{dashboard.url}/#/runs/{attack['id']}")
    expect(heading(page, "Did not hold")).to_be_visible()
    assert_fits(page)
    button(page, "Fix this").click()
    expect(heading(page, "Proven")).to_be_visible()
    assert dashboard.get(f"runs/{run_in(page)}")["result"]["before"] == attack["result"]
    expect(button(page, "Fix this")).to_have_count(0)


def test_a_scripted_model_is_the_fixer(page, project):
    copy_bench(project.folder)
    useless = {"summary": "wait longer", "fixes": [{"use": "backoff", "on": "lookup", "with": {"attempts": 2}}]}
    sound = {"summary": "send a key", "fixes": [{"use": "idempotency", "on": "refund", "with": {"resend": False}}]}
    with scripted(useless, sound) as (variables, prompts), serving(project.folder, env=variables) as served:
        page.goto(served.url)
        page.get_by_label("Fixer").select_option(label="anthropic:small")
        page.get_by_label("Trials per fault").fill("5")
        page.get_by_label("Pass rate to prove").fill("0.5")
        button(page, "Attack → Fix → Prove").click()
        expect(heading(page, "Proven")).to_be_visible()
        assert len(prompts) == 2
        expect(page.locator(".ruling.rejected")).to_contain_text("model: wait longerby anthropic:small")
        expect(page.locator(".ruling.accepted")).to_contain_text("model: send a keyby anthropic:small")
        expect(page.locator(".facts")).to_contain_text("anthropic:small")
        assert KEY not in page.content()
        assert_fits(page)


def test_a_third_run_leaves_the_form_with_links_to_the_two_under_way(page, dashboard):
    dashboard.finish(target="bench", command="fix", trials=5, slo=0.5)
    page.goto(dashboard.url)
    page.get_by_label("Seed").fill("5")
    running = {dashboard.start(target="bench", trials=ENDLESS)["id"] for _ in range(2)}
    try:
        button(page, "Attack").click()
        links = page.get_by_role("alert").get_by_role("link")
        expect(links).to_have_count(2)
        expect(page.get_by_role("alert")).to_contain_text("--max-runs")
        expect(page.get_by_label("Seed")).to_have_value("5")
        assert {one.get_attribute("href").removeprefix("#/runs/") for one in links.all()} == running
        assert_fits(page)
        links.first.click()
        expect(button(page, "Cancel")).to_be_visible()
    finally:
        for run in running:
            dashboard.cancel(run)


def test_a_target_that_is_renamed_while_it_is_served_shows_its_result(page, project):
    copy_bench(project.folder)
    with serving(project.folder, "--target .") as served:
        served.finish(target="bench", trials=2)
        page.goto(served.url)
        page.get_by_label("Trials per fault").fill("5")
        project.edit('name = "bench"', 'name = "till"')
        button(page, "Attack").click()
        expect(heading(page, "Did not hold")).to_be_visible()
        expect(page.locator("h1")).to_have_text("till")
        lane(page, DOUBLE_REFUND, "before").get_by_role("slider").press("End")
        page.keyboard.press("Enter")
        expect(heading(page, "A rule broke")).to_be_visible()
        link(page, "Runs").first.click()
        expect(page.locator("section h2")).to_have_text(["till", "bench"])


def test_the_list_has_every_stored_run_or_says_which_it_leaves_out(page, project):
    copy_bench(project.folder / "shop")
    Project(project.folder / "shop").edit('name = "bench"', 'name = "shop"')
    project.run("chaos --target shop --trials 5", 1)
    with serving(project.folder) as served:
        page.goto(f"{served.url}/#/runs")
        page.locator("section", has=heading(page, "shop")).locator(".row").click()
        lane(page, DOUBLE_REFUND, "before").get_by_role("link").click()
        expect(heading(page, "A rule broke")).to_be_visible()
        page.go_back()
        lane(page, DOUBLE_REFUND, "before").get_by_role("slider").press("End")
        page.keyboard.press("Enter")
        expect(page.locator(".blank")).to_contain_text("bulwark serve with its folder as --target")
    with serving(project.folder, "--target refundbot") as served:
        page.goto(f"{served.url}/#/runs")
        expect(page.locator(".banner", has_text="left out")).to_contain_text("1 run of shop")
        expect(heading(page, "No runs yet")).to_have_count(0)
        assert_fits(page)


def test_a_trend_joins_only_runs_of_the_same_faults(page, project):
    copy_bench(project.folder)
    project.edit(
        "[[rules]]", '[[faults]]\nname = "harmless"\non = "lookup"\nsteps = [{ do = "delay", ms = 1 }]\n\n[[rules]]'
    )
    project.run("chaos --trials 4", 1)
    project.run("chaos --trials 4 --fault harmless", 0)
    project.run("chaos --trials 4 --shard 1/2", 1)
    with serving(project.folder) as served:
        page.goto(f"{served.url}/#/runs")
        expect(page.locator(".row")).to_contain_text(["2 faults, shard 1/2", "only harmless", "2 faults"])
        expect(page.locator(".trend")).to_have_count(0)

        last = served.finish(target="bench", trials=6)["id"]
        first = served.get("runs")["runs"][-1]["id"]
        page.reload()
        expect(page.locator(".trend")).to_contain_text("Resilience under 2 faults")
        assert [point.get_attribute("href") for point in page.locator(".trend a").all()] == [
            f"#/runs/{first}",
            f"#/runs/{last}",
        ]
        assert_fits(page)
        page.locator(".row", has_text="shard").click()
        expect(page.locator(".banner")).to_contain_text("only shard 1/2")
        expect(button(page, "Fix this")).to_have_count(0)
        assert_fits(page)


def test_a_run_of_a_folder_is_not_replayed_on_the_built_in_target_of_its_name(page, project):
    copy_bench(project.folder / "shop")
    Project(project.folder / "shop").edit("<= 49", "<= 50")
    project.run("chaos --target shop --trials 5", 1)
    with serving(project.folder) as served:
        page.goto(f"{served.url}/#/runs")
        page.locator(".row").click()
        expect(heading(page, "Did not hold")).to_be_visible()
        assert button(page, "Fix this").count() == 0
        for key in ("End", "Enter"):
            lane(page, DOUBLE_REFUND, "before").get_by_role("slider").press(key)
        expect(heading(page, "The trial could not be replayed")).to_be_visible()
