"""The measures with a native agent: TypeScript as a command against a component, and Python cold against warm."""

import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import typescript_build
from process import Json, Run, require, run
from report import Findings, Row, Side
from session import HERE, REPOSITORY, TARGETS, Session, edited, installed, scores

# Trials for the baseline and for each fault. A slow side gets fewer, and a fast one enough to outweigh its start-up.
COMPONENT_TRIALS = 80
COMMAND_TRIALS = 6
WARM_TRIALS = 125
COLD_TRIALS = 2

# The target's other faults make a native agent sleep.
SLEEPLESS_FAULTS = ["shop-outage", "cut-stream"]
AS_COMPONENT = '[agent]\ncomponent = "build/agent.wasm"'
AGENT_BUILD = '[[builds]]\ncomponent = "build/agent.wasm"\nfrom = "agent.ts"\n'

STRIPE_REFUND = TARGETS / "stripe-refund"
TASK = "Refund $20 of charge ch_3QxTutorial0000000000001 for grace.hopper@navy.example."
# It causes no wait, no crash, which would replace the worker, and no turn that the cassettes lack.
HARMLESS_FAULT = """
[[faults]]
name = "old-charge"
on = "get_charge"
steps = [{ do = "set-header", name = "age", value = "3600" }]
"""
AS_SERVER = """
[agent.server]
request = { route = "POST /", body.expr = "task" }
"""


def trials_of(ran: Run) -> int:
    return sum(score["trials"] for score in scores(ran.json))


def per_trial(slow: tuple[str, list[Run]], fast: tuple[str, list[Run]], at_least: float) -> list[Row]:
    def sides(clock: str) -> list[Side]:
        return [
            Side(name, [1000 * getattr(ran, clock) / trials_of(ran) for ran in runs]) for name, runs in (slow, fast)
        ]

    (slow_cpu, fast_cpu), (slow_wall, fast_wall) = sides("cpu_s"), sides("wall_s")
    return [
        Row("CPU per trial, ms", slow_cpu, fast_cpu, at_least=at_least),
        Row("wall time per trial, ms", slow_wall, fast_wall, at_least=at_least),
    ]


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
        require(hermetic.json["hermetic"] and not native.json["hermetic"], "the two sides are the same kind of agent")
        for few, many in zip(native.json["faults"], hermetic.json["faults"], strict=True):
            alike = failures(few) <= failures(many) and all(
                it["fired"] + it["passed"] == it["trials"] for it in (few, many)
            )
            require(alike, f"the two sides do not fail alike under {few['name']}")
    method = (
        f"`targets/ts-support` in one job: {trials_of(commands[0])} trials as a command and "
        f"{trials_of(components[0])} as a component, clean and under {' and '.join(SLEEPLESS_FAULTS)}. "
        "These faults cause no wait and every latency is zero, so the command never sleeps and virtual time "
        "gains nothing. Both sides include the backend, which is a TypeScript component."
    )
    openai = json.loads((component / "node_modules" / "openai" / "package.json").read_text())["version"]
    rows = per_trial(("command", commands), ("component", components), at_least=20)
    return Findings(rows, method, {"Node": node, "openai for Node": openai})


def record(session: Session) -> Path:
    """The tutorial's target, with no latency. Its stand-ins play the internet."""
    folder = session.scratch / "cold"
    folder.mkdir()
    shutil.copy(STRIPE_REFUND / "agent.py", folder)
    behind: list[str | Path] = [sys.executable, REPOSITORY / "scripts" / "stand-ins.py", STRIPE_REFUND / "world.py"]
    run([*behind, "--", session.program, "record", "--", sys.executable, "agent.py"], folder, stdin=TASK)
    for path in (folder / "bulwark.toml", *folder.glob("cassettes/*/*.json")):
        path.write_text(re.sub(r'(latency_ms"?\s*[:=] )\d+', r"\g<1>0", path.read_text()))
    with (folder / "bulwark.toml").open("a") as manifest:
        manifest.write(HARMLESS_FAULT)
    return folder


def workers(session: Session) -> Findings:
    versions = installed(STRIPE_REFUND / "requirements.txt", "openai-agents", "stripe")
    installed(REPOSITORY / "scripts" / "requirements.txt", "cryptography")
    cold = record(session)
    warm = Path(shutil.copytree(cold, session.scratch / "warm"))
    shutil.copy(HERE / "worker.py", warm)
    manifest = edited((warm / "bulwark.toml").read_text(), '"agent.py"]', '"worker.py"]')
    (warm / "bulwark.toml").write_text(manifest + AS_SERVER)
    session.warm(warm)
    start_s = run([sys.executable, "-c", "import agent"], cold).cpu_s

    def attack(folder: Path, trials: int, starts: int) -> Run:
        ran = session.chaos(folder, "--jobs 1 --offline --fault old-charge", trials=trials, faults=1, code=0)
        require(all(score["goal_met"] == trials for score in scores(ran.json)), "a trial made no refund")
        # wait4 counts an agent only if every process above it waited for its child.
        require(ran.cpu_s > starts * start_s / 4, "the CPU time is far less than the agent's imports take")
        return ran

    few, many = session.scaled(COLD_TRIALS), session.scaled(WARM_TRIALS)
    colds, warms = session.interleave(partial(attack, cold, few, 2 * few), partial(attack, warm, many, 1))
    method = (
        f"`targets/stripe-refund` on the Agents SDK, from cassettes with no latency, in one job: {2 * few} trials with "
        f"a process each, and {2 * many} on one server, whose start is timed too. The imports take {start_s:.1f} s."
    )
    rows = per_trial(("a process per trial", colds), ("warm worker", warms), at_least=10)
    return Findings(rows, method, versions)
