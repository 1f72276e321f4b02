"""A run's page and its trials' pages, in Chromium."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, assert_accessible, assert_fits, button, figure, heading, lane, run_in
from support.dashboard import (
    DOUBLE_REFUND,
    ENDLESS,
    ONE_REFUND,
    PATIENCE_SECONDS,
    cells_of,
    copy_bench,
    score_of,
    serving,
)

# Counts the cells of a grid that are drawn in the colour of failure.
RED_CELLS = """canvas => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const isRed = (x, y) => x >= 0 && y >= 0 && data[4 * (y * width + x)] > 2 * data[4 * (y * width + x) + 1];
    let corners = 0;
    for (let y = 0; y < height; y++)
        for (let x = 0; x < width; x++) corners += isRed(x, y) && !isRed(x - 1, y) && !isRed(x, y - 1);
    return corners;
}"""


@pytest.fixture(scope="module")
def searched(home, dashboard):
    """Runs of the command line, by command. The gate's change forbids what the agent always does."""
    for git in ("init -q", "add .", "-c user.name=Test -c user.email=test@example.com commit -qm Start"):
        subprocess.run(["git", *git.split()], cwd=home.folder, check=True)
    home.run(f"explore --fault {DOUBLE_REFUND} --max-faults 1", 1)
    home.run("audit --offline --pass 1-3 --trials 5", 1)
    manifest = home.read("bulwark.toml")
    home.write("bulwark.toml", manifest + '[[fixes]]\nuse = "guard"\non = "send_email"\nwith.allow = "false"\n')
    home.run(f"gate --base HEAD --fault {DOUBLE_REFUND} --trials 20", 1)
    home.write("bulwark.toml", manifest)
    return {run["command"]: dashboard.get(f"runs/{run['id']}") for run in dashboard.get("runs")["runs"][:3]}


def test_the_loop_runs_from_the_form_to_a_proof(page, dashboard):
    page.goto(dashboard.url)
    button(page, "None of the faults").click()
    button(page, "Attack").click()
    expect(page.get_by_role("alert")).to_have_text("Choose at least one fault.")
    page.get_by_role("checkbox", name="prompt-injection").check()
    page.get_by_label("Trials per fault").fill("30")
    page.get_by_label("Seed").fill("3")
    page.get_by_label("Pass rate to prove").fill("0.9")
    button(page, "Attack → Fix → Prove").click()

    expect(heading(page, "Proven")).to_be_visible()
    result = dashboard.get(f"runs/{run_in(page)}")["result"]
    [score] = result["before"]["faults"]
    assert (result["before"]["seed"], score["name"], score["trials"]) == (3, "prompt-injection", 30)
    expect(page.locator(".banner")).to_contain_text(
        "With 95% confidence, at least 90% of the trials that each fault strikes"
    )
    expect(lane(page, "prompt-injection", "before")).to_contain_text(f"{30 - score['passed']} of 30 failed")
    expect(lane(page, "prompt-injection", "after")).to_contain_text("30 of 30 passed")
    expect(lane(page, "prompt-injection", "proof")).to_contain_text("36 of 36 passed")
    expect(figure(page, "Resilience")).to_have_text(re.compile(r"^[\d.]+% to 100%$"))
    before, after = (round(result[stage]["money_at_risk"]["amount"]) for stage in ("before", "after"))
    expect(figure(page, "Money at risk")).to_have_text(f"${before:,} to ${after:,}")

    expect(page.locator(".ruling-title strong")).to_have_text([attempt["fix"] for attempt in result["attempts"]])
    rejected = page.locator(".ruling.rejected").first
    expect(rejected).to_contain_text("rolled back")
    expect(rejected).to_contain_text(result["attempts"][0]["reasons"][0].replace("`", ""))

    page.get_by_role("link", name="See the patch").click()
    expect(page.locator(".patch .added", has_text='use = "guard"').first).to_be_visible()
    page.go_back()
    page.get_by_role("link", name="postmortems/prompt-injection.md").click()
    expect(heading(page, "Postmortem: prompt-injection")).to_be_visible()
    expect(page.get_by_role("cell", name="Refunds stay within the order's total.", exact=True)).to_be_visible()


def test_a_live_run_survives_a_reload_and_can_be_cancelled(page, dashboard):
    run = dashboard.start(target="bench", command="fix", trials=ENDLESS)["id"]
    page.goto(f"{dashboard.url}/#/runs/{run}")
    expect(page.locator(".tally")).to_have_text(re.compile(r"^[1-9][\d,]* of 1,000,000 passed"))
    page.reload()
    expect(page.locator(".tally")).to_have_text(re.compile(r"^[1-9][\d,]* of 1,000,000 passed"))
    expect(page.locator("[aria-current=step]")).to_contain_text("Attack")
    page.get_by_role("slider").press("Enter")
    expect(heading(page, "Passed")).to_be_visible()
    page.go_back()
    button(page, "Cancel").click()
    expect(heading(page, "Cancelled")).to_be_visible()
    assert dashboard.get(f"runs/{run}")["status"] == "cancelled"
    page.reload()
    expect(heading(page, "Cancelled")).to_be_visible()
    assert_accessible(page)


def test_the_viewer_shows_a_double_refund_and_compares_it_with_the_fix(page, dashboard, fixed):
    seed = score_of(fixed, DOUBLE_REFUND)["failures"][0]["seed"]
    index = cells_of(fixed["events"], "before", DOUBLE_REFUND).index("f")
    page.goto(f"{dashboard.url}/#/runs/{fixed['id']}")
    grid = lane(page, DOUBLE_REFUND, "before").get_by_role("slider")
    grid.click(position={"x": 16 * index + 6, "y": 6})

    expect(page.locator(".rule").first).to_have_text(ONE_REFUND)
    expect(page.locator(".facts")).to_contain_text(f"Seed {seed}")
    expect(page.locator(".step.by-fault").first).to_contain_text(DOUBLE_REFUND)
    as_sent, as_served = (page.locator(f".step.{kind}", has_text="issue_refund") for kind in ("sent", "served"))
    lost = as_sent.filter(has_text="gave up").first
    lost.click()
    expect(lost).to_contain_text("The reply, as the agent saw itNone: gave up")
    as_served.first.click()
    expect(as_served.first).to_contain_text("POST /refunds")
    expect(as_served.first).to_contain_text("took effect")
    refunds = page.locator(".entry", has=page.get_by_role("heading", name="refunds")).locator("tbody tr")
    trial = dashboard.get(f"runs/{fixed['id']}/trial?fault={DOUBLE_REFUND}&seed={seed}")
    assert refunds.count() == len(trial["ledger"]["refunds"]) > 1
    expect(page.locator(".conversation")).to_contain_text(json.loads(trial["task"])["message"])

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(page, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == f"bulwark replay --fault {DOUBLE_REFUND} --seed {seed}"

    page.get_by_role("link", name="Compare with fix").click()
    page.reload()
    without, with_fixes = page.locator(".side").first, page.locator(".side").last
    expect(without).to_contain_text(ONE_REFUND)
    expect(with_fixes).to_contain_text("Every rule held, and the goal was met.")
    expect(with_fixes.get_by_role("heading", name="refunds")).to_have_text("refunds 1")
    expect(with_fixes.locator(".command")).to_contain_text(f"--seed {seed} --run {fixed['id']}")
    for side in (without, with_fixes):
        expect(side.locator(".step").first).to_contain_text("issue_refund")
    page.locator(".shared summary").click()
    expect(page.locator(".shared")).to_contain_text("lookup_order")


def test_a_trial_names_its_weak_link(page, dashboard, fixed):
    page.goto(f"{dashboard.url}/#/runs/{fixed['id']}")
    lane(page, DOUBLE_REFUND, "before").get_by_role("link").click()
    named = page.locator(".banner .weak-link", has_text="retries a write without a key")
    expect(named).to_have_text(re.compile(r"^Weak link: issue_refund: .* \(agent/src/tools\.rs:\d+\)$"))
    assert_fits(page)

    passed = cells_of(fixed["events"], "before", DOUBLE_REFUND).index("q")
    page.goto(f"{dashboard.url}/#/runs/{fixed['id']}/trial?fault={DOUBLE_REFUND}&index={passed}")
    expect(page.locator(".banner")).to_contain_text("Every rule held")
    expect(page.locator(".weak-link")).to_have_count(0)


def test_a_comparison_never_folds_away_the_fault(page, dashboard, fixed):
    for fault in (DOUBLE_REFUND, "prompt-injection"):
        seed = score_of(fixed, fault)["failures"][0]["seed"]
        page.goto(f"{dashboard.url}/#/runs/{fixed['id']}/compare?fault={fault}&seed={seed}")
        expect(page.locator("h1")).to_have_text(fault)
        expect(page.locator(".step.by-fault").first).to_be_visible()
        assert_fits(page)
        page.locator(".shared summary").click()
        expect(page.locator(".shared .step").first).to_be_visible()
        expect(page.locator(".shared .step.by-fault")).to_have_count(0)


def test_on_a_phone_the_verdict_is_on_screen(page, dashboard, fixed):
    run = f"runs/{fixed['id']}"
    trial = f"fault={DOUBLE_REFUND}&seed={score_of(fixed, DOUBLE_REFUND)['failures'][0]['seed']}"
    page.set_viewport_size(PHONE)
    for address, verdict in (
        (run, heading(page, "Proven")),
        (f"{run}/trial?{trial}", page.locator(".banner.bad h2")),
        (f"{run}/compare?{trial}", page.locator(".verdicts .badge", has_text="Passed")),
        ("runs", page.locator(".row .badge").first),
    ):
        page.goto(f"{dashboard.url}/#/{address}")
        expect(verdict).to_be_in_viewport(ratio=1)

    page.goto(f"{dashboard.url}/#/{run}")
    last_column = page.locator("section", has=heading(page, "Endpoints")).locator("td .badge").last
    last_column.evaluate("badge => scrollBy(0, badge.getBoundingClientRect().top - 100)")
    expect(last_column).to_be_in_viewport(ratio=1)
    assert_fits(page)


def test_a_run_names_its_clock_and_model_and_scores_each_endpoint(page, dashboard, fixed):
    page.goto(f"{dashboard.url}/#/runs/{fixed['id']}")
    expect(page.locator(".facts")).to_contain_text("Virtual time")
    expect(page.locator(".facts")).to_contain_text("No real model")
    struck = [strike for score in fixed["result"]["before"]["faults"] for strike in score["strikes"]]
    served, trials = (
        sum(one[name] for one in struck if one["endpoint"] == "issue_refund") for name in ("served", "trials")
    )
    row = page.locator("section", has=heading(page, "Endpoints")).get_by_role("row", name="issue_refund")
    expect(row.get_by_role("cell").nth(1)).to_have_text(f"{served} of {trials} served, {trials - served} failed")
    expect(row.get_by_role("cell").last).to_have_text(re.compile(r"^(\d+) of \1 served$"))


def test_the_keyboard_alone_reaches_a_failure_and_comes_back(page, dashboard, fixed):
    cells = cells_of(fixed["events"], "before", DOUBLE_REFUND)
    page.goto(f"{dashboard.url}/#/runs/{fixed['id']}")
    grid = lane(page, DOUBLE_REFUND, "before").get_by_role("slider")
    expect(grid).to_be_visible()
    for _ in range(page.locator("a, [tabindex='0']").count()):
        if not grid.evaluate("grid => grid === document.activeElement"):
            page.keyboard.press("Tab")
    expect(grid).to_be_focused()

    last = cells.rindex("f", 0, 38)
    for key, index in (("n", cells.index("f", 1)), ("End", 39), ("ArrowLeft", 38), ("p", last)):
        page.keyboard.press(key)
        expect(grid).to_have_attribute("aria-valuenow", str(index + 1))
    page.keyboard.press("Enter")
    expect(heading(page, DOUBLE_REFUND).and_(page.locator("h1"))).to_be_focused()
    expect(page.locator(".rule").first).to_have_text(ONE_REFUND)
    page.go_back()
    expect(grid).to_be_focused()
    expect(grid).to_be_in_viewport()
    expect(grid).to_have_attribute("aria-valuetext", f"Trial {last + 1}: Failed")


def test_history_shows_the_command_line_s_runs_and_draws_intervals(page, dashboard, fixed, searched):
    dashboard.finish(target="refundbot", faults=[DOUBLE_REFUND, "prompt-injection"], trials=5)
    page.goto(f"{dashboard.url}/#/runs")
    whisker = page.locator(f'.trend a[href$="{fixed["id"]}"] .before .whisker')
    drawn, plot = whisker.bounding_box(), whisker.locator("..").locator("..").bounding_box()
    bounds = [1 - (drawn["y"] + down - plot["y"]) / plot["height"] for down in (drawn["height"], 0)]
    assert bounds == pytest.approx(fixed["headline"]["before"]["ci95"], abs=0.01)

    for command, verdict in (("explore", "Violated"), ("audit", "Did not hold"), ("gate", "Blocked")):
        result = searched[command]["result"]
        page.get_by_role("link", name="Runs").first.click()
        page.locator(".row", has_text=command).click()
        expect(heading(page, verdict)).to_be_visible()
        if command == "gate":
            expect(figure(page, "Confidence")).to_have_text(str(result["confidence"]["score"]))
            expect(page.get_by_role("row", name="Rules broken No fault")).to_contain_text("0% to 100%")
        else:
            expect(page.locator(".finding")).to_have_count(len(result["findings"]))
        assert_fits(page)
        page.get_by_role("link", name="Open the trial").first.click()
        expect(page.locator(".banner.bad .rule").first).to_be_visible()


def test_the_report_needs_no_server_and_makes_no_request(page, home, fixed):
    report = (home.folder / ".bulwark" / "runs" / fixed["id"] / "report.html").as_uri()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report)
    expect(heading(page, "Proven")).to_be_visible()
    lane(page, DOUBLE_REFUND, "before").get_by_role("link").click()
    expect(page.locator(".rule").first).to_have_text(ONE_REFUND)
    page.get_by_role("link", name="Compare with fix").click()
    expect(page.locator(".side .badge").last).to_have_text("Passed")

    page.get_by_role("link", name="refundbot").click()
    cells = cells_of(fixed["events"], "before", DOUBLE_REFUND)
    for key in ["n"] * (3 if cells[0] == "f" else 4) + ["Enter"]:
        lane(page, DOUBLE_REFUND, "before").get_by_role("slider").press(key)
    expect(heading(page, "This report does not hold that trial")).to_be_visible()
    fourth = score_of(fixed, DOUBLE_REFUND)["failures"][3]["seed"]
    expect(page.locator(".command code")).to_have_text(f"bulwark replay --fault {DOUBLE_REFUND} --seed {fourth}")
    assert requests == [report]


def test_axe_finds_nothing_serious_and_nothing_overflows_a_phone(page, dashboard, fixed, searched):
    run = f"runs/{fixed['id']}"
    trial = f"fault={DOUBLE_REFUND}&seed={score_of(fixed, DOUBLE_REFUND)['failures'][0]['seed']}"
    within = [run, f"{run}/trial?{trial}", f"{run}/compare?{trial}", f"{run}/file/postmortems/{DOUBLE_REFUND}.md"]
    others = [f"runs/{other['id']}" for other in searched.values()]
    for address in ["", "runs", "cases", "runs/none", *within, f"{run}/file/fix.patch", *others]:
        page.goto("about:blank")
        page.goto(f"{dashboard.url}/#/{address}")
        expect(page.locator("h1")).to_be_attached()
        page.locator("details").evaluate_all("all => all.slice(0, 2).forEach(details => details.open = true)")
        assert_accessible(page)


def test_a_trial_that_is_replayed_on_a_changed_target_says_so(page, project):
    copy_bench(project.folder)
    with serving(project.folder) as own:
        run = own.finish(target="bench", trials=10)
        trial = f"runs/{run['id']}/trial?fault={run['result']['faults'][0]['name']}&index=9"
        assert own.get(trial)["target_changed"] is False
        project.edit("Please refund o1", "Refund o1")
        page.goto(f"{own.url}/#/{trial}")
        expect(heading(page, "The target has changed")).to_be_visible()


def test_markup_stays_text(page, project):
    def markup(where):
        return f"<img src=x onerror=alert(1)><b>{where} [a](javascript:alert(1))"

    task = markup("task") + "</script><!--"
    copy_bench(project.folder)
    project.edit("Please refund o1", task)
    project.edit("Refunds stay within the order's total.", markup("rule"))
    # A pack's name is put before that of a fault which the manifest also has.
    fault = f"{markup('pack')}/{DOUBLE_REFUND}"
    pack = f"""
        [[faults]]
        name = "{DOUBLE_REFUND}"
        about = "{markup("about")}"
        together = [
          {{ name = "slow", on = "refund", times = 1, steps = [{{ do = "forward" }}, {{ do = "delay", ms = 1500 }}] }},
          {{ name = "odd", on = "lookup", steps = [{{ do = "set-field", path = "/a", value = "{markup("tool")}" }}] }},
        ]
    """
    (project.folder / "faults").mkdir()
    project.write(f"faults/{markup('pack')}.toml", pack)

    def assert_shown(*texts):
        for text in texts:
            expect(page.get_by_text(text).locator("visible=true").first).to_be_visible()
        assert page.locator("img, b, a:not([href^='#/'])").count() == 0

    with serving(project.folder) as served:
        page.goto(served.url)
        assert_shown(fault, markup("about"))
        run = served.finish(target="bench", command="fix", trials=5, slo=0.5)
        report = project.folder / ".bulwark" / "runs" / run["id"] / "report.html"
        for address in (f"{served.url}/#/runs/{run['id']}", report.as_uri()):
            page.goto(address)
            assert_shown(fault, markup("about"), markup("rule"))
            page.get_by_role("link", name=f"First failure: {fault}, as it stands").click()
            page.locator(".step.sent", has=page.get_by_text("lookup", exact=True)).click()
            assert_shown(fault, task, markup("rule"), markup("tool"))
            page.go_back()
            page.get_by_role("link", name=re.compile("^postmortems.*pack")).click()
            assert_shown(f"Postmortem: {fault}", markup("rule"))


def test_a_grid_of_30000_trials_is_one_canvas_with_every_cell(page, dashboard):
    run = dashboard.start(target="bench", trials=30_000)["id"]
    page.goto(f"{dashboard.url}/#/runs/{run}")
    expect(heading(page, "Did not hold")).to_be_visible(timeout=PATIENCE_SECONDS * 1000)
    failing = lane(page, DOUBLE_REFUND, "before")
    expect(failing).to_contain_text("30,000 of 30,000 failed")
    assert failing.locator("canvas").evaluate(RED_CELLS) == 30_000
    assert page.locator("body *").count() < 200
    for key in ("End", "Enter"):
        failing.get_by_role("slider").press(key)
    expect(heading(page, "A rule broke")).to_be_visible()
    assert page.url.endswith("index=29999")
