#!/usr/bin/env python3
"""Checks that each field failure tells a careless agent from a sound one, and that each fault of the model, openai,
anthropic and mcp packs does to an official SDK what it should. Prints a line for each case; exits 1 on any miss.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from expected import EFFECTS, ROWS, Row

HERE = Path(__file__).resolve().parent
APIS = ["chat", "responses", "messages"]
# For each pack: the target whose endpoints its probe calls, and the probe's command.
PROBES = {
    "model": ("streams", ["probe_models.py", *APIS]),
    "openai": ("streams", ["probe_models.py", "chat", "responses"]),
    "anthropic": ("streams", ["probe_models.py", "messages"]),
    "mcp": ("tools", ["probe_tools.py"]),
}

# A case's name, and what was wrong with it.
Result = tuple[str, list[str]]


class NoVerdict(Exception):
    pass


@dataclass
class Bulwark:
    binary: str
    packs: list[str]
    scratch: Path
    flags: list[str]

    def run(self, command: str, target: Path, *arguments: str, **env: str) -> Any:
        line = [self.binary, command, "--json", "--target", str(target), "--out", str(self.scratch / "out")]
        line += [*arguments, *self.flags, *(f"--pack={pack}" for pack in self.packs)]
        # The agents' `python3` must be this one, which has the SDKs.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | env | {"PATH": path})
        if done.returncode not in (0, 1):
            raise NoVerdict(f"exit {done.returncode}: {done.stderr.strip()}")
        result = json.loads(done.stdout)
        if "native" in result and (result["native"]["clock"] == "real") != bool(self.flags):
            raise NoVerdict(f"it ran on the other clock: {result['native']['why_real']}")
        return result


def judge(score: Any, careless: Row | None) -> list[str]:
    """What is wrong with the score of one trial, which should pass and meet the goal unless the agent is careless."""
    failure = next(iter(score["failures"]), None)
    if failure is None:
        return ["it passed"] if careless else [] if score["goal_met"] else ["it missed the goal"]
    cause = failure["cause"] or ""
    if careless and failure["rules"] == [careless.rule] and careless.cause in cause:
        return []
    return [f"it broke {failure['rules']} ({failure['outcome']}: {cause})"]


def check_rows(bulwark: Bulwark, target: str, agent: str, api: str) -> list[Result]:
    rows = ROWS[target]
    faults = [f"--fault={name}" for name in rows]
    card = bulwark.run("chaos", HERE / target, "--trials=1", "--jobs=1", *faults, AGENT=agent, API=api)
    scores = {score["name"]: score for score in card["faults"]}
    who = f"{agent} {api}".strip()
    results = [(f"{target} with no fault, {who}", judge(card["baseline"], None))]
    for name, row in rows.items():
        if name in scores and scores[name]["fired"]:
            misses = judge(scores[name], row if agent == "careless" else None) + scores[name]["warnings"]
        else:
            misses = ["it never fired"]
        results.append((f"{name}, {who}", misses))
    return results


def probe_target(bulwark: Bulwark, pack: str) -> Path:
    """A copy of a target that runs a probe, and in which each fault strikes the first call to every endpoint."""
    target, command = PROBES[pack]
    copy = shutil.copytree(HERE / target, bulwark.scratch / pack)
    manifest = (copy / "bulwark.toml").read_text(encoding="utf-8")
    manifest = re.sub(r"(?m)^command = .*", f"command = {json.dumps(['python3', *command])}", manifest)
    manifest = re.sub(r"(?m)^deadline_ms = .*", "deadline_ms = 120_000", manifest)
    for name in EFFECTS[pack]:
        manifest += f'\n[[faults]]\nname = "probe-{name}"\nuse = "{pack}/{name}"\n'
        manifest += "nth = 1\ntimes = 100\none_endpoint = false\n"
    (copy / "bulwark.toml").write_text(manifest, encoding="utf-8")
    return copy


def probe(bulwark: Bulwark, target: Path, name: str | None) -> dict[str, str]:
    trial = bulwark.run("replay", target, "--seed=1", *([f"--fault=probe-{name}"] if name else []))
    if trial["outcome"] != "answered":
        raise NoVerdict(f"the probe did not answer ({trial['outcome']}: {trial['cause']})")
    if name and not trial["fired"]:
        raise NoVerdict("it never fired")
    lines: dict[str, str] = json.loads(trial["answer"])
    return lines


def check_effects(bulwark: Bulwark, pack: str) -> list[Result]:
    listed = bulwark.run("faults", HERE / "writes", "--all")["faults"]
    source = next((path for path in bulwark.packs if Path(path).stem == pack), f"built-in {pack}")
    names = {fault["name"].rpartition("/")[2] for fault in listed if fault["source"] == source}
    unmatched = sorted(names ^ EFFECTS[pack].keys())
    results = [(f"expected.py covers the {pack} pack", [f"only one of them has {name}" for name in unmatched])]
    target = probe_target(bulwark, pack)
    clean = probe(bulwark, target, None)

    def check(name: str) -> list[Result]:
        effects = EFFECTS[pack][name]
        misses = [f"no call is {calls}" for calls in effects if not any(fnmatchcase(call, calls) for call in clean)]
        for call, line in probe(bulwark, target, name).items():
            glob = next((glob for calls, glob in effects.items() if fnmatchcase(call, calls)), None)
            if not (line == clean[call] if glob is None else line != clean[call] and fnmatchcase(line, glob)):
                misses.append(f"{call}: expected {glob or clean[call]!r}, got {line!r}")
        return [(f"{pack}/{name} against the SDK", misses)]

    for name in EFFECTS[pack]:
        results += attempt(f"{pack}/{name} against the SDK", partial(check, name))
    return results


def attempt(name: str, job: Callable[[], list[Result]]) -> list[Result]:
    try:
        return job()
    except NoVerdict as error:
        return [(name, [str(error)])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the bulwark binary")
    parser.add_argument("--pack", action="append", default=[], help="a draft to test in place of a built-in pack")
    parser.add_argument("--only", default="", help="run only the jobs whose name holds this, such as `rows writes`")
    parser.add_argument("--jobs", type=int, default=4, help="how many run at once")
    parser.add_argument("--real-time", action="store_true", help="run the agents on the real clock")
    options = parser.parse_args()
    started, cases, missed = time.monotonic(), 0, 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        packs = [str(Path(pack).resolve()) for pack in options.pack]
        bulwark = Bulwark(options.binary, packs, Path(scratch), ["--real-time"] if options.real_time else [])
        jobs = {f"pack {pack}": partial(check_effects, bulwark, pack) for pack in PROBES}
        for target in ROWS:
            for agent in ("careless", "sound"):
                for api in APIS if target == "streams" else [""]:
                    jobs[f"rows {target} {agent} {api}"] = partial(check_rows, bulwark, target, agent, api)
        for running in [pool.submit(attempt, name, job) for name, job in jobs.items() if options.only in name]:
            for name, misses in running.result():
                print("MISS" if misses else "ok  ", name, *(f"\n       {miss}" for miss in misses), flush=True)
                cases, missed = cases + 1, missed + bool(misses)
    print(f"{cases - missed} of {cases} cases as expected, in {time.monotonic() - started:.0f} s")
    return 1 if missed or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
