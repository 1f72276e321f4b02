"""How often the real `bulwark gate` blocks a noisy agent: beside itself, and with a planted drop in its pass rate.

Prints a Markdown table. Exits 1 if a target was missed, and 2 if a measure was refused. Needs git, bash and zig.
"""

import argparse
import bisect
import functools
import itertools
import json
import math
import resource
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

ALPHA = 0.02
MOST_FALSE_BLOCKS = 0.05
LEAST_POWER = 0.95
# The tests that this agent's noise brings into the correction:
# rules, goal, errors and latency, clean and faulted, and rules under its one fault.
TESTS = 9

# A component repeats exactly on a seed, and both sides get the same one. SALT makes their noise independent,
# and the task, which the fault changes, does so for clean and faulted trials.
WASM_AGENT = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static uint64_t state;

static int below(int bound) {  // SplitMix64
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % bound;
}

int main(void) {
    if (getentropy(&state, sizeof state)) abort();
    state ^= strtoull(getenv("SALT"), NULL, 10) * 0xd1342543de82ef95;
    for (int c; (c = getchar()) != EOF;) state = state * 0x100000001b3 + c;
    usleep(1000 * (100 + below(800)));
    int luck = below(100);
    if (luck < atoi(getenv("CRASHES"))) return 1;
    puts(luck >= atoi(getenv("PASSES")) + atoi(getenv("CRASHES")) ? "wrong" : below(10) ? "done" : "later");
}
"""
# Its noise is the operating system's. A native trial's clock starts at its first request.
NATIVE_AGENT = r"""
exec 3<>"/dev/tcp/127.0.0.1/${API_URL##*:}"
printf 'GET /status HTTP/1.1\r\nconnection: close\r\n\r\n' >&3
read -r <&3
luck=$((SRANDOM % 100))
if ((luck < CRASHES)); then exit 1; fi
if ((luck >= PASSES + CRASHES)); then echo wrong; elif ((SRANDOM % 10)); then echo done; else echo later; fi
"""
MANIFEST = """
name = "noisy"
tasks = ["Do the job."]
goal = "answer.startsWith('done')"
agent.{agent}
agent.env = {{ SALT = "{salt}", PASSES = "{passes}", CRASHES = "{crashes}" }}
services.api = {{ url = "https://api.example.com", env = "API_URL" }}
endpoints.status = {{ service = "api", route = "GET /status", effect = "read", latency_ms = 0, reply.body = "up" }}
faults = [{{ name = "hurried", on = "task", steps = [{{ do = "append-text", text = " Hurry." }}] }}]
rules = [{{ says = "It answers, and is not wrong.", check = "!crashed && !answer.startsWith('wrong')" }}]
"""


@dataclass(frozen=True)
class Measure:
    base: int
    """The percentage of the base's trials that pass."""
    change: int
    trials: int
    crashes: int = 3
    """The percentage of trials that crash, on either side. The other failures are wrong answers."""
    native: bool = False

    @property
    def differing(self) -> tuple[float, float]:
        """The chances that a pair is worse, and that it is better."""
        base, change = self.base / 100, self.change / 100
        return base * (1 - change), (1 - base) * change


MEASURES = {
    "itself": Measure(90, 90, trials=400),
    "drop": Measure(90, 80, trials=400),
    "drop-from-perfect": Measure(100, 90, trials=200, crashes=0),
    "native-itself": Measure(60, 60, trials=20, crashes=20, native=True),
}
CALCULATED = [(100, 90), (90, 80), (55, 45)]


class Refusal(Exception):
    """Why a measure gives no figure."""


def binomial(n: int, p: float) -> list[float]:
    if p in (0, 1):
        return [float(k == n * p) for k in range(n + 1)]
    ways = (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) for k in range(n + 1))
    return [math.exp(log + k * math.log(p) + (n - k) * math.log1p(-p)) for k, log in enumerate(ways)]


@functools.cache
def significant(differing: int) -> int:
    """A test of this many differing pairs passes Holm's first and strictest step if fewer than this many are better."""
    return sum(p < ALPHA / TESTS for p in itertools.accumulate(binomial(differing, 0.5)))


def power(measure: Measure, sets: int) -> float:
    """The exact chance that the sign test finds the drop, in any of `sets` sets of pairs."""
    worse, better = measure.differing
    found = 0.0
    for differing, chance in enumerate(binomial(measure.trials, worse + better)):
        if chance > 1e-9:
            found += chance * sum(binomial(differing, better / (worse + better))[: significant(differing)])
    return 1 - (1 - found) ** sets


def trials_needed(base: int, change: int, sets: int) -> int:
    sizes = range(10, 2000, 10)
    return sizes[bisect.bisect_left(sizes, LEAST_POWER, key=lambda n: power(Measure(base, change, n), sets))]


def run(folder: Path, *command: str | Path, codes: tuple[int, ...] = (0,)) -> str:
    try:
        ran = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise Refusal(f"cannot run {command[0]}: {error.strerror}") from None
    if ran.returncode not in codes:
        raise Refusal(f"{command[0]} {command[1]} exited with {ran.returncode}\n{ran.stderr[-2000:]}")
    return ran.stdout


def prepare(folder: Path, native: bool) -> str:
    """Makes a repository with the agent in it, and gives the manifest's line for that agent."""
    run(folder, "git", "init", "--quiet")
    if native:
        (folder / "agent.sh").write_text(NATIVE_AGENT)
        return 'command = ["bash", "agent.sh"]'
    (folder / "agent.c").write_text(WASM_AGENT)
    run(folder, "zig", "cc", "-target", "wasm32-wasi", "-Os", "-s", "-o", "agent.wasm", "agent.c")
    return 'component = "agent.wasm"'


def compare(bulwark: Path, folder: Path, agent: str, measure: Measure, seed: int) -> dict[str, Any]:
    def write(passes: int, salt: int) -> None:
        text = MANIFEST.format(agent=agent, salt=salt, passes=passes, crashes=measure.crashes)
        (folder / "bulwark.toml").write_text(text)

    write(measure.base, 2 * seed)
    run(folder, "git", "add", ".")
    settings = ["-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "commit.gpgsign=false"]
    run(folder, "git", *settings, "commit", "--quiet", "--no-verify", "--message", "The base")
    write(measure.change, 2 * seed + 1)
    options = f"--base HEAD --json --jobs 1 --seed {seed} --trials {measure.trials}"
    gate: dict[str, Any] = json.loads(run(folder, bulwark, "gate", *options.split(), codes=(0, 1)))
    shutil.rmtree(folder / ".bulwark")
    return gate


def check_noise(measure: Measure, gates: list[dict[str, Any]]) -> None:
    """Sides that shared their noise, or ran the same manifest, would flatter the gate."""
    for scope in ("clean", "faults"):
        rows = [row for gate in gates for row in gate["measures"] if (row["measure"], row["scope"]) == ("rules", scope)]
        pairs = sum(row["pairs"] for row in rows)
        if pairs != len(gates) * measure.trials:
            raise Refusal(f"{scope}: {pairs} pairs were compared, not {len(gates) * measure.trials}")
        for kind, chance in zip(("worse", "better"), measure.differing, strict=True):
            count = sum(row[kind] for row in rows)
            if abs(count - pairs * chance) > 5 * math.sqrt(pairs * chance * (1 - chance)):
                raise Refusal(f"{scope}: {count} of {pairs} pairs are {kind}, not about {pairs * chance:.0f}")


def cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def report(bulwark: Path, name: str, measure: Measure, seeds: range) -> bool:
    """Prints the measure's row, and says whether it met its target."""
    with tempfile.TemporaryDirectory(prefix="bulwark-bench-") as scratch:
        folder = Path(scratch)
        agent = prepare(folder, measure.native)
        start = cpu_s()
        gates = [compare(bulwark, folder, agent, measure, seed) for seed in seeds]
    check_noise(measure, gates)
    verdicts = [gate["verdict"] for gate in gates]
    blocked = verdicts.count("BLOCKED")
    if measure.base == measure.change:
        target, met = f"At most {MOST_FALSE_BLOCKS:.0%}", blocked / len(gates) <= MOST_FALSE_BLOCKS
    else:
        target, met = f"At least {LEAST_POWER:.0%}", blocked / len(gates) >= LEAST_POWER
    print(
        f"| `{name}` | {measure.base}% to {measure.change}% | {measure.trials} | {blocked} of {len(gates)} "
        f"| {verdicts.count('WARNING')} | {target}{'' if met else ': **missed**'} | {cpu_s() - start:.0f} s |",
        flush=True,
    )
    return met


def calculate() -> None:
    print(f"`--trials` for a power of {LEAST_POWER:.0%}, with {TESTS} tests in the correction:\n")
    print("| Pass rate | A drop in clean and faulted trials | In one of them |\n|---|---|---|")
    for base, change in CALCULATED:
        print(f"| {base}% to {change}% | {trials_needed(base, change, 2)} | {trials_needed(base, change, 1)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bulwark", type=Path, nargs="?", help="a release build; without one, sizes are calculated")
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}; all by default")
    parser.add_argument("--comparisons", type=int, default=200, metavar="N", help="for each measure; 200 by default")
    parser.add_argument("--trials", type=int, metavar="N", help="in place of each measure's own")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(MEASURES)}")
    if arguments.comparisons < 1 or (arguments.trials is not None and arguments.trials < 1):
        parser.error("--comparisons and --trials must be above 0")
    if arguments.bulwark is None:
        calculate()
        return 0

    print("| Measure | Pass rate | `--trials` | Blocked | Warned | Target | CPU |\n|---|---|---|---|---|---|---|")
    met = []
    for name in arguments.measures or MEASURES:
        measure = replace(MEASURES[name], trials=arguments.trials or MEASURES[name].trials)
        try:
            met.append(report(arguments.bulwark.absolute(), name, measure, range(1, arguments.comparisons + 1)))
        except Refusal as refusal:
            print(f"{name}: {refusal}", file=sys.stderr)
            return 2
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
