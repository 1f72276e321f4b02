"""The measures on RefundBot: what its fixes cost, and the time for a proof."""

import shutil
from functools import partial
from pathlib import Path

from process import Run, require, run
from report import Findings, Row, Side
from session import Session, scores, tell

FAULTS = 8
RED_TRIALS = 200
FIXES_TRIALS = 300
LOWEST_SLO = 0.8


def slo(session: Session, full: float) -> float:
    """A proof's trials go as 1 / (1 - SLO)."""
    return round(max(LOWEST_SLO, 1 - (1 - full) / min(session.scale, 1)), 6)


def prove(session: Session, full_slo: float) -> Run:
    options = f"--slo {slo(session, full_slo)} --no-memory"
    if session.scale < 1:
        # With fewer, Red would miss some faults.
        options += f" --trials {max(20, session.scaled(RED_TRIALS))}"
    ran = session.bulwark(session.scratch, f"fix --target refundbot {options}", code=0)
    require(ran.json["proven"], "the fixes were not proven")
    proof = ran.json["proof"]["faults"]
    wanted = ran.json["claim"]["trials_per_fault"]
    require([score["passed"] for score in proof] == [wanted] * FAULTS, "the last run lacks some of its trials")
    return ran


def attack(session: Session, folder: Path, *, fixed: bool) -> float:
    """CPU milliseconds for each trial."""
    trials = max(20, session.scaled(FIXES_TRIALS))
    ran = session.chaos(folder, "--jobs 1", trials=trials, faults=FAULTS, code=0 if fixed else 1)
    for score in ran.json["faults"]:
        as_it_should = score["fired"] and (score["passed"] == trials) == fixed
        require(as_it_should, f"{score['passed']} of {trials} passed {score['name']} in {folder.name}")
    return 1000 * ran.cpu_s / (trials * (1 + FAULTS))


def fixes(session: Session) -> Findings:
    require(shutil.which("git"), "git is not on PATH")
    tell("  proving the fixes")
    accepted = sum(attempt["accepted"] for attempt in prove(session, 0.99).json["attempts"])
    fixed, plain = session.copy("refundbot", "fixed"), session.copy("refundbot", "plain")
    # Inside another repository, `git apply` would skip the patch.
    run(["git", "init", "--quiet"], fixed)
    run(["git", "apply", max(session.scratch.glob("out/runs/*-fix-*/fix.patch"))], fixed)
    session.warm(fixed)
    session.warm(plain)
    with_all, with_none = session.interleave(
        partial(attack, session, fixed, fixed=True), partial(attack, session, plain, fixed=False)
    )
    row = Row("CPU per trial, ms", Side("all fixes", with_all), Side("none", with_none), at_most=1.5)
    method = (
        f"RefundBot with the {accepted} fixes that `fix` proves, and with none, over a whole `chaos` run in one job: "
        f"{max(20, session.scaled(FIXES_TRIALS)):,} trials clean, and as many under each of {FAULTS} faults."
    )
    return Findings([row], method)


def proof(session: Session) -> Findings:
    # A short proof first, which fills the compilation cache, playbook and all.
    session.bulwark(session.scratch, "fix --target refundbot --fault rate-limit --trials 20 --slo 0.8", code=0)
    ran = prove(session, 0.9999)
    result = ran.json
    trials = sum(attempt["trials"] for attempt in result["attempts"])
    trials += sum(score["trials"] for card in ("before", "after", "proof") for score in scores(result[card]))
    name = f"SLO {result['slo']}"
    rows = [
        Row("wall time, s", Side(name, [ran.wall_s])),
        Row("CPU time, s", Side(name, [ran.cpu_s])),
        Row("trials", Side(name, [trials])),
    ]
    method = (
        f"`bulwark fix --target refundbot --slo {result['slo']} --no-memory` on all cores, in one round. "
        "The trials are those that its JSON reports: of the attempts, and of the three scorecards."
    )
    return Findings(rows, method)
