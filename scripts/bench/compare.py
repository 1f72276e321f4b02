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
# What each of Bulwark's entries adds under [agent].
VARIANTS = {"model over HTTP": "", "model as a function": 'env.LOCAL_MODEL = "1"\n'}


def prepare(folder: Path, agent_keys: str) -> Path:
    shutil.copytree(TARGET, folder, dirs_exist_ok=True)
    manifest = (folder / "bulwark.toml").read_text().replace("[agent]\n", f"[agent]\n{agent_keys}")
    fault = manifest[manifest.index("[[faults]]") : manifest.index("[[rules]]")]
    copies = (fault.replace('name = "', f'name = "{copy}-') for copy in range(FAULT_COPIES))
    (folder / "bulwark.toml").write_text(manifest.replace(fault, "".join(copies)))
    return folder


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
    timing = json.loads(subprocess.check_output([sys.executable, script, str(TRIALS)]))
    if timing["failed"] != TRIALS:
        sys.exit(f"{script.name}: {timing['failed']} of {TRIALS} trials failed, and all of them should")
    return TRIALS / float(timing["cpu_s"])


def report(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> None:
    print("Trials per CPU-second, and their ratios: the median of the rounds, and the range")
    for name, rates in theirs.items():
        print(f"{name}: {statistics.median(rates):,.0f}")
    for name, rates in ours.items():
        print(f"bulwark, {name}: {statistics.median(rates):,.0f}")
        for peer, peer_rates in theirs.items():
            ratios = [rate / other for rate, other in zip(rates, peer_rates, strict=True)]
            print(f"  {statistics.median(ratios):.2f} times {peer} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bulwark", type=Path, help="a release build")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", type=Path, default=HERE, help="a folder of peer_*.py scripts")
    arguments = parser.parse_args()
    peers = sorted(arguments.peers.glob("peer_*.py"))
    program = str(arguments.bulwark.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: prepare(Path(scratch, name), keys) for name, keys in VARIANTS.items()}
        # Warms the compilation cache.
        subprocess.run(
            [program, "replay", "--fault", "timeout-after-commit", "--seed", "1"], cwd=TARGET, capture_output=True
        )
        ours: dict[str, list[float]] = {name: [] for name in folders}
        theirs: dict[str, list[float]] = {peer.stem.removeprefix("peer_"): [] for peer in peers}
        # Each round runs every entrant in turn, so that a busy spell weighs on all of them.
        for _ in range(arguments.rounds):
            for name, folder in folders.items():
                ours[name].append(bulwark_rate(program, folder))
            for rates, peer in zip(theirs.values(), peers, strict=True):
                rates.append(peer_rate(peer))
    report(ours, theirs)


if __name__ == "__main__":
    main()
