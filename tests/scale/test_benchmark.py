"""The benchmark's cheap measures, at a tiny scale. Nothing here asserts a timing."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.project import REPOSITORY

pytestmark = pytest.mark.slow

RUN = REPOSITORY / "scripts" / "bench" / "run.py"
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="`cores` needs two")


def bench(program, arguments, code, **variables):
    command = [sys.executable, RUN, program, "--scale", "0.0004", "--rounds", "1", *arguments]
    ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert ran.returncode == code, ran.stdout + ran.stderr
    return ran


def script(path, source):
    path.write_text(f"#!{sys.executable}\nimport json, subprocess, sys\n{source}\n")
    path.chmod(0o755)
    return path


def timer(path, failed="int(sys.argv[1])"):
    """Plays a peer or the floor."""
    return script(path, f'print(json.dumps({{"cpu_s": 0.5, "failed": {failed}}}))')


@pytest.fixture
def program(tmp_path):
    """With no floor beside it."""
    (tmp_path / "bulwark").symlink_to(shutil.which("bulwark"))
    return tmp_path / "bulwark"


def test_the_peers_and_the_floor(program):
    timer(program.with_name("bench-floor"))
    report = json.loads(bench(program, ["peers", "--json"], 0).stdout)
    rows = report["measures"]["peers"]["rows"]
    assert [row["second"]["name"] for row in rows[::2]] == ["agentproof-sim", "balagan-agent", "native floor"]
    assert [(row["at_least"], row["verdict"]) for row in rows] == [(3, "scaled")] + [(None, None)] * 5
    assert rows[-1]["second"]["values"] == [400]
    assert rows[-1]["ratio"]["median"] == rows[-1]["first"]["values"][0] / 400
    assert report["versions"].keys() == {"bulwark", "Python", "agentproof-sim", "balagan-agent"}


@two_cores
def test_the_table(program):
    printed = bench(program, ["cores", "million", "--rounds", "2"], 0).stdout
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| `")]
    assert [(row[0], " to " in row[3], *row[4:]) for row in rows] == [
        ("`cores`: wall time, s", True, "at least 1.8", "scaled"),
        ("`million`: wall time, s", False, "at most 11", "scaled"),
        ("`million`: peak memory, MiB", False, "at most 1.2", "scaled"),
    ]
    assert all(words in printed for words in ("is not the measure", "Hardware: ", "Versions: bulwark "))


@two_cores
@pytest.mark.parametrize(
    ("damage", "why"),
    [
        ("card['faults'].pop()", "expected 21 times 1 trials"),
        ("card['baseline']['passed'] = 0", "a clean trial failed"),
        ("card['faults'][3]['passed'] = 1", "1 faulted trials passed"),
        ("card['digest'] = str(sys.argv)", "do not share one digest"),
        ("sys.exit(3)", "exited with 3, not 1"),
    ],
)
def test_a_broken_run_gives_no_figure(tmp_path, damage, why):
    source = f"""
ran = subprocess.run(["bulwark", *sys.argv[1:]], stdout=subprocess.PIPE)
if sys.argv[1] == "chaos":
    card = json.loads(ran.stdout)
    {damage}
    print(json.dumps(card))
sys.exit(ran.returncode)"""
    cores = json.loads(bench(script(tmp_path / "broken", source), ["cores", "--json"], 2).stdout)["measures"]["cores"]
    assert cores["rows"] == [] and why in cores["refused"]


def test_a_broken_peer_gives_no_figure(program):
    timer(program.with_name("peer_agentproof.py"))
    timer(program.with_name("peer_balagan.py"), failed="19")
    ran = bench(program, ["peers", "--peers", program.parent], 2)
    assert "peer_balagan.py: 19 of 20 trials failed" in ran.stderr and "| `peers`" not in ran.stdout


def test_missing_tools_are_named(program):
    for peer in ("peer_agentproof.py", "peer_balagan.py"):
        timer(program.with_name(peer))
    ran = bench(program, ["typescript", "peers", "--peers", program.parent], 2, PATH=str(program.parent))
    assert "node is not on PATH" in ran.stderr and "cargo build --profile dist -p bench-floor" in ran.stderr
    assert ran.stdout.count("| `peers`") == 4
