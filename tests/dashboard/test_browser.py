"""The dashboard and report.html, in Chromium. It is `chromium` on PATH, or the program that CHROMIUM names."""

import json
import os
import re
import shutil
import subprocess

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from support.dashboard import DOUBLE_REFUND, ENDLESS, PATIENCE_SECONDS, cells_of, copy_bench, serving
from support.project import REPOSITORY, Project
from support.watch import EVE, attacked, case, mail_shield, once

ONE_REFUND = "At most one refund per order."
PHONE, WIDE = {"width": 390, "height": 800}, {"width": 1280, "height": 900}
# Counts the cells of a grid that are drawn in the colour of failure.
RED_CELLS = """canvas => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const isRed = (x, y) => x >= 0 && y >= 0 && data[4 * (y * width + x)] > 2 * data[4 * (y * width + x) + 1];
    let corners = 0;
    for (let y = 0; y < height; y++)
        for (let x = 0; x < width; x++) corners += isRed(x, y) && !isRed(x - 1, y) && !isRed(x, y - 1);
    return corners;
}"""

expect.set_options(timeout=PATIENCE_SECONDS * 1000 / 5)


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, or if anything breaks the content security policy."""
    with browser.new_context(viewport=WIDE, reduced_motion="reduce") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(PATIENCE_SECONDS * 1000 / 5)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda said: errors.append(said.text) if said.type == "error" else None)
        yield page
        assert [error for error in errors if not error.startswith("Failed to load resource")] == []


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    copy_bench(folder / "bench")
    shutil.copytree(REPOSITORY / "targets" / "refundbot", folder, dirs_exist_ok=True)
    return Project(folder)


@pytest.fixture(scope="module")
def dashboard(home):
    with serving(home.folder, "--target . --target bench") as served:
        yield served


@pytest.fixture(scope="module")
def fixed(dashboard):
    faults = [DOUBLE_REFUND, "prompt-injection"]
    return dashboard.finish(target="refundbot", command="fix", faults=faults, trials=40, seed=7, slo=0.9)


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


def lane(page, fault, stage):
    return page.locator(f'[data-fault="{fault}"] [data-stage="{stage}"]')


def heading(page, name):
    return page.get_by_role("heading", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def figure(page, name):
    return page.locator(".figure", has_text=name).locator(".value")


def run_in(page):
    page.wait_for_url(re.compile(r"#/runs/."))
    return page.url.split("#/runs/")[1]


def score_of(run, fault):
    return next(score for score in run["result"]["before"]["faults"] if score["name"] == fault)


def assert_accessible(page):
    for scheme, viewport in (("light", WIDE), ("dark", PHONE)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(viewport)
        violations = Axe().run(page).response["violations"]
        grave = [found for found in violations if found["impact"] in ("serious", "critical")]
        assert [(found["id"], found["nodes"][0]["html"]) for found in grave] == [], page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], page.url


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


def test_a_fixed_case_with_no_shield_claims_no_protection(page, project):
    once(project, attacked(), until=None)
    with serving(project.folder, "--target refundbot") as served:
        page.goto(f"{served.url}/#/cases/1")
        expect(page.locator(".banner.warn")).to_contain_text("not paused, and the proven guard is not installed")
        expect(page.locator(".states .plain")).to_have_text(["Paused (not done)", "Quarantined (not done)"])
        assert page.request.get(f"{served.url}/api/cases/1").json()["case"]["key"] == case(project)["key"]
        assert_accessible(page)


def test_a_case_is_followed_until_it_is_fixed(page, project):
    with mail_shield(project) as shield, serving(project.folder, "--target refundbot") as served:
        once(project, attacked(), until="paused", flags=shield.flags)
        page.goto(f"{served.url}/#/cases")
        expect(page.locator(".row .badge")).to_have_text("Paused")
        assert_accessible(page)
        page.get_by_role("link", name="mailbot").click()
        expect(page.locator("[aria-current=step]")).to_have_text("Paused")
        expect(page.locator(".banner")).to_contain_text("The agent is paused")

        once(project, until=None, code=0, flags=shield.flags)
        expect(heading(page, "Fixed")).to_be_visible()
        expect(page.locator(".episode-step", has_text="Source of the value")).to_contain_text("read_inbox")
        expect(page.locator(".episode-step", has_text="Violation")).to_contain_text(f'"to": "{EVE}"')
        expect(page.locator("dd > pre")).to_have_text([guard["allow"] for guard in case(project)["patch"]["guards"]])
        expect(page.get_by_role("row", name="Before the patch")).to_contain_text("Violates")
        expect(page.get_by_role("row", name="After the patch")).to_contain_text("No violation")
        assert_accessible(page)


def test_a_token_comes_from_the_form_or_the_address(page, project):
    token = "correct+horse/battery="
    with serving(project.folder, "--target refundbot", {"BULWARK_SERVE_TOKEN": token}) as guarded:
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


def test_a_busy_public_dashboard_shows_a_recording(page, project):
    with serving(project.folder, f"--public --target refundbot --max-trials {ENDLESS}") as public:
        recorded = public.finish(target="refundbot", trials=5)["id"]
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
