"""Measures trials per CPU-second on `targets/bench`, beside the peers, in one run.

Usage: python scripts/bench/compare.py path/to/bulwark [--rounds N]
The peers must be installed: pip install -r scripts/bench/requirements.txt
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = HERE.parents[1] / "targets" / "bench"
TRIALS = 4000
# `chaos` runs as many clean trials as it runs under each fault, and a clean trial is cheaper.
# With the fault listed many times they are a small share, which is timed but not counted.
FAULT_COPIES = 40


def prepare(folder: Path) -> None:
    shutil.copytree(TARGET, folder, dirs_exist_ok=True)
    manifest = (folder / "bulwark.toml").read_text()
    fault = manifest[manifest.index("[[faults]]") : manifest.index("[[rules]]")]
    copies = (fault.replace('name = "', f'name = "{copy}-') for copy in range(FAULT_COPIES))
    (folder / "bulwark.toml").write_text(manifest.replace(fault, "".join(copies)))


def bulwark_rate(program: str, folder: Path) -> float:
    """Times the whole process, start-up included."""
    before = os.times()
    command = [program, "chaos", "--json", "--jobs", "1", "--trials", str(TRIALS // FAULT_COPIES)]
    output = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    after = os.times()
    failed = sum(fault["trials"] - fault["passed"] for fault in json.loads(output)["faults"])
    if failed != TRIALS:
        sys.exit(f"{failed} of {TRIALS} trials failed, and all of them should")
    return TRIALS / (after.children_user + after.children_system - before.children_user - before.children_system)


def peer_rate(script: Path) -> float:
    """A peer's script takes a number of trials, and times them itself, without its imports."""
    report = json.loads(subprocess.check_output([sys.executable, script, str(TRIALS)]))
    if report["failed"] != TRIALS:
        sys.exit(f"{script.name}: {report['failed']} of {TRIALS} trials failed, and all of them should")
    return TRIALS / float(report["cpu_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bulwark", type=Path, help="a release build")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", type=Path, default=HERE, help="a folder of peer_*.py scripts")
    arguments = parser.parse_args()
    peers = sorted(arguments.peers.glob("peer_*.py"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder)
        program = str(arguments.bulwark.resolve())
        bulwark_rate(program, folder)  # Warms the compilation cache.
        # Each round runs every entrant in turn, so that a busy spell weighs on all of them.
        rounds = [(bulwark_rate(program, folder), list(map(peer_rate, peers))) for _ in range(arguments.rounds)]
    print(f"{'':<12} {'trials/CPU-s':>12}   Bulwark's ratio to it: median (range) of {len(rounds)} rounds")
    print(f"{'bulwark':<12} {statistics.median(rate for rate, _ in rounds):>12,.0f}")
    for index, peer in enumerate(peers):
        ratios = [rate / theirs[index] for rate, theirs in rounds]
        median = statistics.median(theirs[index] for _, theirs in rounds)
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{peer.stem.removeprefix('peer_'):<12} {median:>12,.0f}   {spread}")


if __name__ == "__main__":
    main()
