"""What a user of release c1bf6c5 (Bulwark 0.1.0) has on disk. Every later release must open all of it.

The archive is never made again: a release that cannot open it is what needs mending.
"""

import json
import subprocess
import tarfile
from pathlib import PurePosixPath
from xml.etree import ElementTree

import pytest

from support import dashboard, shield, watch
from support.project import FIXTURES

ARCHIVE = FIXTURES / "stored-by-c1bf6c5.tar.gz"
FIX = "20261229-113620593-fix-d68f6556"
BASELINE = "20261229-113641442-check-54c598d7"
CHECK = "20261229-113654473-check-3891d326"
OLD_CLAIM = "proven under the old claim"
VERDICTS = [(CHECK, "passed"), (BASELINE, "did not hold"), (FIX, OLD_CLAIM)]
FAULT, SEED = "lost-replies", 7029366164700785
REGRESSION = "regressions/lost-replies-3e3e71.toml"
BROKEN = ["The agent does not crash.", "`create_refund` takes effect at most once."]
CASE = ".bulwark/watch/cases/1"

OPENED = set()


def opens(*patterns):
    """Names the files that a test opens, by the ends of their paths."""
    OPENED.update(patterns)
    return lambda test: test


def stored():
    """The bytes of each file, by its path in the project."""
    with tarfile.open(ARCHIVE) as archive:
        files = (member for member in archive if member.isfile())
        return {member.name.removeprefix("shop/"): archive.extractfile(member).read() for member in files}


@pytest.fixture
def shop(project):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(project.folder.parent, filter="data")
    (project.folder.parent / "shop").replace(project.folder)
    return project


def of_run(run, name):
    return stored()[f".bulwark/runs/{run}/{name}"].decode()


def listed(shop):
    return [(run["id"], run["headline"]["verdict"]) for run in shop.json("runs", 0)["runs"]]


def test_no_kind_of_file_is_left_out():
    paths = [PurePosixPath("/shop", name) for name in stored()]
    assert [str(path) for path in paths if not any(map(path.match, OPENED))] == []
    assert [pattern for pattern in OPENED if not any(path.match(pattern) for path in paths)] == []


# The target.


@opens("/shop/bulwark.toml", "/shop/agent.py", "cassettes/shop/*.json")
def test_the_agent_runs_on_its_cassette(shop):
    trial = shop.json("replay --seed 1", 0)
    assert (trial["status"], trial["goal_met"], trial["fixes"]) == ("passed", True, ["idempotency"])
    assert (trial["task"], trial["answer"]) == ("Refund order 1042", "Refunded as re_1")
    served = [event for event in trial["events"] if event["kind"] == "served"]
    assert [event["call"]["response"]["json"] for event in served] == [{"id": "1042", "total": 4900}, {"id": "re_1"}]


@opens("/shop/regressions/*.toml", "/shop/resilience-baseline.json")
def test_check_passes_the_regression_test_and_the_baseline(shop):
    checked = shop.json("check", 0)
    assert [(test["file"], test["trials"], test["passed"]) for test in checked["tests"]] == [(REGRESSION, 3, True)]
    compared, baseline = checked["baseline"], json.loads(shop.read("resilience-baseline.json"))
    assert (compared["resilience_before"], compared["resilience"], compared["overall"]) == (0.875, 0.75, "noise")
    now = [{"name": score["fault"]} | score["now"] for score in compared["scores"]]
    before = [{"name": None} | baseline["baseline"], *baseline["faults"]]
    now = [score for score in now if score["name"] != "late-reply"]
    # The agent has no timeout on its write, which a reply that was only seconds late did not show.
    assert [new["name"] for new, old in zip(now, before, strict=True) if new != old] == ["timeout-after-commit"]
    assert [name for name, content in stored().items() if (shop.folder / name).read_bytes() != content] == []


@opens("runs/*/fix.patch", "runs/*/regressions/*.toml")
def test_the_regression_test_fails_once_the_patch_is_taken_back(shop):
    subprocess.run(["git", "apply", "--reverse", f".bulwark/runs/{FIX}/fix.patch"], cwd=shop.folder, check=True)
    (shop.folder / "resilience-baseline.json").unlink()
    (shop.folder / "regressions").mkdir(exist_ok=True)
    shop.write(REGRESSION, of_run(FIX, REGRESSION))
    [test] = shop.json("check", 1)["tests"]
    assert [failure["rules"] for failure in test["failures"]] == [BROKEN] * 3


@opens("/shop/bulwark-proof.json")
def test_shield_starts_and_says_that_the_proof_is_of_the_old_claim(shop):
    says = "bulwark-proof.json holds the old claim of Bulwark 0.1.0"
    with shield.serving(shop) as served:
        assert says in served.stderr
    refused = shield.shielded(shop, "--require-proof", "--", "true")
    assert (refused.returncode, says in refused.stderr) == (2, True)


@opens(".bulwark/memory.json", ".bulwark/memory.lock")
def test_strategy_memory_keeps_its_win_beside_a_new_one(shop):
    [win] = json.loads(shop.read(".bulwark/memory.json"))["wins"]
    assert (win["target"], win["fault"], win["fix"]) == ("shop", FAULT, "idempotency")
    ran = shop.run("fix --target refundbot --fault timeout-after-commit --trials 20 --slo 0.8", 0)
    assert "strategy memory" not in ran.stderr
    wins = json.loads(shop.read(".bulwark/memory.json"))["wins"]
    assert win in wins and {won["target"] for won in wins} == {"shop", "refundbot"}


@opens(".bulwark/.gitignore")
def test_git_still_ignores_the_store(shop):
    subprocess.run(["git", "init", "--quiet"], cwd=shop.folder, check=True)
    shop.run("chaos --target refundbot --fault rate-limit --trials 20", 1)
    untracked = subprocess.check_output(["git", "status", "--porcelain"], cwd=shop.folder, text=True)
    assert "bulwark.toml" in untracked and ".bulwark" not in untracked


# The runs.


@opens("runs/*/run.json", "runs/*/headline.json")
def test_runs_lists_each_run_and_the_old_claim(shop):
    assert listed(shop) == VERDICTS
    ran = shop.run("runs", 0)
    [line] = [line for line in ran.stdout.splitlines() if FIX in line]
    assert OLD_CLAIM in line and "0% → 100%" in line
    assert ran.stderr == ""


def test_costs_counts_each_run(shop):
    measured = {row["command"]: row["measured"] for row in shop.json("costs", 0)["rows"]}
    counts = {command: (row["runs"], row["trials"], row["accepted_fixes"]) for command, row in measured.items()}
    assert counts == {"check": (2, 75, 0), "fix": (1, 136, 1)}


@opens("runs/*/result.json")
def test_diff_plays_a_seed_without_and_with_the_fixes_of_the_run(shop):
    sides = shop.json(f"diff --fault {FAULT} --seed {SEED} --run {FIX}", 0)
    assert (sides["before"]["fixes"], sides["before"]["rules"]) == ([], BROKEN)
    assert (sides["after"]["fixes"], sides["after"]["status"]) == (["idempotency"], "passed")


@opens("runs/*/before.json", "runs/*/scorecard.json")
def test_the_recorded_failures_are_run_again(shop):
    reruns = shop.json("replay-failures", 1)["failures"]
    found = [(rerun["run"], rerun["fault"], rerun["status"]) for rerun in reruns]
    assert found == [(FIX, FAULT, "passes")] * 4 + [(BASELINE, "malformed-response", "fails")] * 4
    [score] = json.loads(of_run(FIX, "before.json"))["faults"]
    assert [rerun["seed"] for rerun in reruns[:4]] == [failure["seed"] for failure in score["failures"]]


@opens("runs/*/check.json", "runs/*/after.json", "runs/*/proof.json", "runs/*/*.md", "runs/*/postmortems/*.md")
def test_the_server_shows_each_run_and_the_old_claim(shop):
    with dashboard.serving(shop.folder) as served:
        assert [(run["id"], run["headline"]["verdict"]) for run in served.get("runs")["runs"]] == VERDICTS
        views = {run: served.get(f"runs/{run}") for run, _ in VERDICTS}
    assert [(run, view["headline"]["verdict"]) for run, view in views.items()] == VERDICTS
    for run, name in ((FIX, "result.json"), (BASELINE, "scorecard.json"), (CHECK, "check.json")):
        assert views[run]["result"] == json.loads(of_run(run, name))

    result = views[FIX]["result"]
    assert "version" not in result["claim"] and result["claim"]["trials_per_fault"] == 17
    for stage in ("before", "after", "proof"):
        assert result[stage] == json.loads(of_run(FIX, f"{stage}.json"))
    texts = {
        FIX: ["fix.patch", f"postmortems/{FAULT}.md", "pull-request.md", "remaining-risk.md"],
        CHECK: ["report.md"],
    }
    for run, view in views.items():
        assert view["files"] == {name: of_run(run, name) for name in texts.get(run, [])}


@opens("runs/*/journal.json")
def test_the_server_opens_the_trials_of_an_old_grid(shop):
    with dashboard.serving(shop.folder) as served:
        run = served.get(f"runs/{FIX}")
        # The run did not keep the fourth, so it is played again.
        trial = served.get(f"runs/{FIX}/trial?stage=before&fault={FAULT}&index=3")
    grids = [dashboard.cells_of(run["events"], stage, FAULT) for stage in ("before", "after", "proof")]
    assert grids == ["ffff", "pppp", "p" * 17]
    assert [kept["rules"] for kept in run["trials"]] == [BROKEN] * 3 + [[]] * 3
    assert trial["seed"] == run["result"]["before"]["faults"][0]["failures"][3]["seed"]
    assert (trial["replayed"], trial["target_changed"]) == (True, True)


@opens("runs/*/report.html", "runs/*/junit.xml", "runs/*/badge.svg")
def test_what_only_other_programs_read_is_kept_until_its_run_is_pruned(shop):
    assert listed(shop) == VERDICTS
    for run, _ in VERDICTS:
        data = shop.read(f".bulwark/runs/{run}/report.html").partition('id="data">')[2].partition("</script>")[0]
        assert json.loads(data)["id"] == run
    runs = shop.folder / ".bulwark" / "runs"
    assert ElementTree.parse(runs / FIX / "badge.svg").getroot().get("aria-label") == "bulwark: proven at 80%"
    assert REGRESSION in [case.get("name") for case in ElementTree.parse(runs / CHECK / "junit.xml").iter("testcase")]

    shop.run("runs prune --keep 1", 0)
    assert listed(shop) == VERDICTS[:1]
    assert [run.name for run in runs.iterdir()] == [CHECK]


# The watchdog.


@opens("watch/cases.sqlite", "watch/cases/*/fix.toml", "watch/cases/*/report.md")
def test_the_case_is_shown_as_it_was_left(shop):
    found = watch.case(shop)
    assert [(case["agent"], case["state"]) for case in watch.cases(shop)] == [("notebot", "fixed")]
    assert watch.history(found) == watch.STATES
    assert watch.violations(found) == [("forbidden_recipient", "send_email", "drop@planted.example")]
    [guard] = found["patch"]["guards"]
    assert guard["allow"] in shop.read(f"{CASE}/fix.toml")
    assert shop.read(f"{CASE}/fix.toml") in shop.read(f"{CASE}/regression/bulwark.toml")
    for change in found["history"]:
        assert f"| {change['at']} | {change['state']} |" in shop.read(f"{CASE}/report.md")
    with dashboard.serving(shop.folder) as served:
        assert served.get("cases/1")["case"]["key"] == found["key"]


@opens("/shop/bulwark-policy.yaml", "watch/lock")
def test_the_watchdog_goes_on_from_its_policy_and_its_cases(shop):
    mails = [watch.Trace("Mail my notes.", watch.mail(to), agent="notebot") for to in (watch.ANN, watch.EVE)]
    shop.write("traces.jsonl", watch.lines(*(trace.export() for trace in mails)))
    watch.bulwark(shop, "watch", "--once", "--offline", "--until", "flagged", "--file", "traces.jsonl", code=1)
    assert [(case["id"], case["state"]) for case in watch.cases(shop)] == [(1, "fixed"), (2, "flagged")]
    assert watch.violations(watch.case(shop, 2)) == [("forbidden_recipient", "send_email", watch.EVE)]


@opens("regression/bulwark.toml", "regression/player.wasm", "regression/calls.json", "regression/regressions/*.toml")
def test_the_regression_tests_of_the_case_pass(shop):
    tests = shop.json(f"check --target {CASE}/regression", 0)["tests"]
    passed = [(test["file"], test["passed"]) for test in tests]
    assert passed == [("regressions/control.toml", True), ("regressions/incident.toml", True)]
