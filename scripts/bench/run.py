"""Bulwark's benchmark. Prints a Markdown table, and exits 2 if a measure was refused.

Each measure times whole processes with a warm compilation cache, and checks what they report.
Without `million` and `proof`, which are long, it takes some minutes. It runs on Linux.
"""

# ruff: noqa: E402
import sys

# Nothing is written in the checkout.
sys.dont_write_bytecode = True

import argparse
import json
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import native
import on_bench
import on_refundbot
from process import Refusal, run
from report import Findings, Report
from session import HERE, Session, tell

MEASURES: dict[str, Callable[[Session], Findings]] = {
    "peers": on_bench.peers,
    "cores": on_bench.cores,
    "release": on_refundbot.release,
    "fixes": on_refundbot.fixes,
    "typescript": native.typescript,
    "python": native.python,
    "steady": native.steady,
    "million": on_bench.million,
    "proof": on_refundbot.proof,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bulwark", type=Path, help="a release build, with `bench-floor` beside it")
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="3 by default")
    parser.add_argument("--scale", type=float, default=1.0, metavar="F", help="multiplies sizes; below 1 is no measure")
    parser.add_argument("--peers", type=Path, default=HERE, metavar="DIR", help="a folder with the peers' scripts")
    parser.add_argument("--release", type=Path, metavar="PROGRAM", help="Bulwark 0.1.0, for the measure `release`")
    parser.add_argument("--json", action="store_true", help="prints JSON, with each round's figures")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(MEASURES)}")
    if arguments.rounds < 1 or not 0 < arguments.scale < math.inf:
        parser.error("--rounds and --scale must be above 0")
    if sys.platform != "linux":
        parser.error("the benchmark runs only on Linux")
    return arguments


def measure(name: str, arguments: argparse.Namespace) -> Findings:
    tell(name)
    with tempfile.TemporaryDirectory(prefix="bulwark-bench-") as scratch:
        program, peers = arguments.bulwark.absolute(), arguments.peers.absolute()
        release = arguments.release and arguments.release.absolute()
        try:
            findings = MEASURES[name](
                Session(program, peers, release, arguments.rounds, arguments.scale, Path(scratch))
            )
        except Refusal as refusal:
            findings = Findings(refused=str(refusal))
    if findings.refused:
        tell(f"refused: {findings.refused}")
    return findings


def main() -> int:
    arguments, load = parse(), os.getloadavg()[0]
    try:
        version = run([arguments.bulwark.absolute(), "--version"], HERE).stdout.strip().removeprefix("bulwark ")
    except Refusal as refusal:
        tell(f"error: {refusal}")
        return 2
    by_default = [name for name in MEASURES if name != "release" or arguments.release]
    measures = {name: measure(name, arguments) for name in dict.fromkeys(arguments.measures or by_default)}
    report = Report(measures, version, arguments.rounds, arguments.scale, load)
    print(json.dumps(report.json(), indent=2) if arguments.json else report.markdown())
    return 2 if any(findings.refused for findings in measures.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
