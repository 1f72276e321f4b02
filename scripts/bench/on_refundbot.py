"""The measures on RefundBot: what its fixes cost, and what a proof costs."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from process import Refusal, Run, require, run
from report import Findings, Row, Side
from session import Session, tell

FAULTS = 8
RED_TRIALS = 200
FIXES_TRIALS = 300
# The longer run has this many times the trials of the shorter one.
LONGER = 4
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


def trials_run(session: Session) -> int:
    """Returns the number of trials that the latest proof ran, by its own record."""
    record = max(session.scratch.glob("out/runs/*-fix-*/run.json"))
    return int(json.loads(record.read_text())["usage"]["trials"])


def warm(session: Session) -> None:
    """Runs a short proof, which fills the compilation cache, playbook and all."""
    session.bulwark(session.scratch, "fix --target refundbot --fault rate-limit --trials 20 --slo 0.8", code=0)


def attack(session: Session, folder: Path, trials: int, *, fixed: bool) -> float:
    """CPU milliseconds for a whole run, for each row of its scorecard."""
    ran = session.chaos(folder, "--jobs 1", trials=trials, faults=FAULTS, code=0 if fixed else 1)
    for score in ran.json["faults"]:
        as_it_should = score["fired"] and (score["passed"] == trials) == fixed
        require(as_it_should, f"{score['passed']} of {trials} passed {score['name']} in {folder.name}")
    return 1000 * ran.cpu_s / (1 + FAULTS)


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
    few = max(20, session.scaled(FIXES_TRIALS))
    many = LONGER * few
    entrants = (
        partial(attack, session, folder, trials, fixed=folder is fixed)
        for folder in (fixed, plain)
        for trials in (few, many)
    )
    all_few, all_many, none_few, none_many = session.interleave(*entrants)

    def whole(name: str, runs: list[float]) -> Side:
        return Side(name, [ms / few for ms in runs])

    def further(name: str, shorter: list[float], longer: list[float]) -> Side:
        return Side(name, [(long - short) / (many - few) for short, long in zip(shorter, longer, strict=True)])

    rows = [
        Row("CPU per trial, ms", whole("all fixes", all_few), whole("none", none_few), at_most=1.3),
        Row("CPU per further trial, ms", further("all fixes", all_few, all_many), further("none", none_few, none_many)),
    ]
    method = (
        f"RefundBot with the {accepted} fixes that `fix` proves, and with none, over a whole `chaos` run in one job: "
        f"{few:,} trials clean, and as many under each of {FAULTS} faults. A run with failures has a report of them "
        f"to write, which flatters the fixes. So the second row is what a run of {many:,} adds to that one."
    )
    return Findings(rows, method)


def release(session: Session) -> Findings:
    if session.release is None:
        raise Refusal("it needs a build of Bulwark 0.1.0, named with --release")
    earlier = replace(session, program=session.release)

    def cost(side: Session) -> tuple[float, int]:
        return prove(side, 0.99).cpu_s, trials_run(side)

    warm(session)
    warm(earlier)
    ours, theirs = session.interleave(partial(cost, session), partial(cost, earlier))
    rows = [
        Row(
            what,
            Side("today", [one[index] for one in ours]),
            Side("0.1.0", [one[index] for one in theirs]),
            at_most=most,
        )
        for index, (what, most) in enumerate([("CPU time, s", 0.333), ("trials", 0.399)])
    ]
    return Findings(
        rows, "`bulwark fix --target refundbot --no-memory` on all cores, with each program's own RefundBot."
    )


def proof(session: Session) -> Findings:
    warm(session)
    ran = prove(session, 0.9999)
    result, trials = ran.json, trials_run(session)
    name = f"SLO {result['slo']}"
    rows = [
        Row("wall time, s", Side(name, [ran.wall_s])),
        Row("CPU time, s", Side(name, [ran.cpu_s])),
        Row("trials", Side(name, [trials])),
    ]
    method = f"`bulwark fix --target refundbot --slo {result['slo']} --no-memory` on all cores, in one round."
    return Findings(rows, method)
