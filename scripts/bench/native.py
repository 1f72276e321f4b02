"""The measures with a native agent: TypeScript as a command against a component, and Python cold against forked."""

import json
import os
import re
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import typescript_build
from process import Json, Run, require, run
from report import Findings, Row, Side
from session import REPOSITORY, TARGETS, Session, edited, installed, scores

# Trials for the baseline and for each fault. A slow side gets fewer, and a fast one enough to outweigh its start-up.
COMPONENT_TRIALS = 80
COMMAND_TRIALS = 6
FORKED_TRIALS = 100
COLD_TRIALS = 6
STEADY_TRIALS = 2500
SAMPLE_INTERVAL_S = 0.5
PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / 2**20

# These faults cause no wait.
SLEEPLESS_FAULTS = ["shop-outage", "cut-stream"]
AS_COMPONENT = '[agent]\ncomponent = "build/agent.wasm"'
AGENT_BUILD = '[[builds]]\ncomponent = "build/agent.wasm"\nfrom = "agent.ts"\n'

STRIPE_REFUND = TARGETS / "stripe-refund"
TASK = "Refund $20 of charge ch_3QxTutorial0000000000001 for grace.hopper@navy.example."
# It causes no wait, and no turn that the cassettes lack.
HARMLESS_FAULT = """
[[faults]]
name = "old-charge"
on = "get_charge"
steps = [{ do = "set-header", name = "age", value = "3600" }]
"""


def trials_of(ran: Run) -> int:
    return sum(score["trials"] for score in scores(ran.json))


def per_trial(slow: tuple[str, list[Run]], fast: tuple[str, list[Run]]) -> list[Row]:
    def sides(clock: str) -> list[Side]:
        return [
            Side(name, [1000 * getattr(ran, clock) / trials_of(ran) for ran in runs]) for name, runs in (slow, fast)
        ]

    (slow_cpu, fast_cpu), (slow_wall, fast_wall) = sides("cpu_s"), sides("wall_s")
    return [Row("CPU per trial, ms", slow_cpu, fast_cpu), Row("wall time per trial, ms", slow_wall, fast_wall)]


def failures(score: Json) -> set[tuple[int, str]]:
    return {(failure["seed"], failure["outcome"]) for failure in score["failures"]}


def typescript(session: Session) -> Findings:
    for tool in ("node", "npm"):
        require(shutil.which(tool), f"{tool} is not on PATH")
    node = run(["node", "--version"], session.scratch).stdout.strip().removeprefix("v")
    require(
        [*map(int, node.split(".")[:2])] >= [22, 18], f"Node {node} cannot run agent.ts; put 22.18 or later on PATH"
    )
    component = typescript_build.built(session)
    command = Path(shutil.copytree(component, session.scratch / "ts-command", symlinks=True))
    manifest = edited((command / "bulwark.toml").read_text(), AGENT_BUILD, "")
    (command / "bulwark.toml").write_text(edited(manifest, AS_COMPONENT, '[agent]\ncommand = ["node", "agent.ts"]'))

    def attack(folder: Path, trials: int) -> Run:
        options = "--jobs 1" + "".join(f" --fault {fault}" for fault in SLEEPLESS_FAULTS)
        # With fewer, a fault might never fire.
        return session.chaos(folder, options, trials=max(4, trials), faults=len(SLEEPLESS_FAULTS), code=1)

    session.warm(component)
    session.warm(command)
    commands, components = session.interleave(
        partial(attack, command, session.scaled(COMMAND_TRIALS)),
        partial(attack, component, session.scaled(COMPONENT_TRIALS)),
    )
    for native, hermetic in zip(commands, components, strict=True):
        require("native" in native.json and "native" not in hermetic.json, "the two sides are the same kind of agent")
        for few, many in zip(native.json["faults"], hermetic.json["faults"], strict=True):
            alike = failures(few) <= failures(many) and all(
                it["fired"] + it["passed"] == it["trials"] for it in (few, many)
            )
            require(alike, f"the two sides do not fail alike under {few['name']}")
    method = (
        f"`targets/ts-support` in one job: {trials_of(commands[0])} trials as a command and "
        f"{trials_of(components[0])} as a component, clean and under {' and '.join(SLEEPLESS_FAULTS)}. "
        "Both sides include the backend, which is a TypeScript component."
    )
    openai = json.loads((component / "node_modules" / "openai" / "package.json").read_text())["version"]
    rows = per_trial(("command", commands), ("component", components))
    return Findings(rows, method, {"Node": node, "openai for Node": openai})


def record(session: Session, name: str) -> Path:
    """The tutorial's target, with its model replayed. Its stand-ins play the internet."""
    installed(REPOSITORY / "scripts" / "requirements.txt", "cryptography")
    folder = session.scratch / name
    folder.mkdir()
    shutil.copy(STRIPE_REFUND / "agent.py", folder)
    behind: list[str | Path] = [sys.executable, REPOSITORY / "scripts" / "stand-ins.py", STRIPE_REFUND / "world.py"]
    run([*behind, "--", session.program, "record", "--", sys.executable, "agent.py"], folder, stdin=TASK)
    manifest = folder / "bulwark.toml"
    manifest.write_text(re.sub(r"(?m)^live = .*\n", "", manifest.read_text()) + HARMLESS_FAULT)
    return folder


def python(session: Session) -> Findings:
    versions = installed(STRIPE_REFUND / "requirements.txt", "openai-agents", "stripe")
    folder = record(session, "python")

    def one_more_trial(options: str, trials: int, *, is_forked: bool, least_ms: int = 0) -> tuple[float, float]:
        """The CPU time and the wall time of a trial in ms, without what a run pays once."""
        short, long = (
            session.bulwark(folder, f"replay --seed 1 --tries {n} {options}", code=0) for n in (1, 1 + trials)
        )
        require(
            long.json["goal_met"] and long.json["elapsed_ms"] >= least_ms, "a trial made no refund, or did not wait"
        )
        require(long.json["native"]["forked"] == long.json["hermetic"] == is_forked, "the agent started another way")
        return 1000 * (long.cpu_s - short.cpu_s) / trials, 1000 * (long.wall_s - short.wall_s) / trials

    few, many = session.scaled(COLD_TRIALS), session.scaled(FORKED_TRIALS)
    cold, forked, waiting = session.interleave(
        partial(one_more_trial, "--real-time", few, is_forked=False),
        partial(one_more_trial, "", many, is_forked=True),
        partial(one_more_trial, "--fault model-hangs", many, is_forked=True, least_ms=600_000),
    )
    cpu = (Side("cold start", [ms for ms, _ in cold]), Side("forked", [ms for ms, _ in forked]))
    wall = (Side("waits ten minutes", [ms for _, ms in waiting]), Side("clean", [ms for _, ms in forked]))
    method = (
        f"`targets/stripe-refund` on the Agents SDK, from cassettes, in one job: {few} trials with `--real-time`, and "
        f"{many} in virtual time, clean and under `model-hangs`. Each is timed as what it adds to a run of one trial."
    )
    rows = [Row("CPU per trial, ms", *cpu, at_least=10), Row("wall time per trial, ms", *wall, at_most=2)]
    return Findings(rows, method, versions)


def memory_mib(process: Path, depth: int) -> float:
    """The resident memory of a process's descendants, down to this depth."""
    total = 0.0
    for children in process.glob("task/*/children") if depth else ():
        with suppress(OSError):
            for child in (Path("/proc", pid) for pid in children.read_text().split()):
                total += int((child / "statm").read_text().split()[1]) * PAGE_MIB + memory_mib(child, depth - 1)
    return total


def steady(session: Session) -> Findings:
    versions = installed(STRIPE_REFUND / "requirements.txt", "openai-agents", "stripe")
    folder, trials, samples = record(session, "steady"), session.scaled(STEADY_TRIALS), []
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.chaos, folder, "--jobs 2 --fault old-charge", trials=trials, faults=1, code=0)
        while not running.done():
            # These are Bulwark, the two processes of each supervisor, and each template.
            samples.append(memory_mib(Path("/proc/self"), depth=4))
            time.sleep(SAMPLE_INTERVAL_S)
    require(running.result().json["hermetic"], "the agent did not repeat")
    tenth = max(1, len(samples) // 10)
    late = Side("last tenth", [statistics.median(samples[-tenth:])])
    early = Side("second tenth", [statistics.median(samples[tenth : 2 * tenth])])
    method = f"{2 * trials} trials of `targets/stripe-refund` in two jobs: the memory of all that outlives a trial."
    return Findings([Row("resident memory, MiB", late, early, at_most=1.2)], method, versions)
