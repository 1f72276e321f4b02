"""Ordinary agents on real frameworks run as they are: in virtual time, repeatably, and without changing their files.

Each agent refunds two orders at once, with random idempotency keys, and retries with jitter.
FRAMEWORKS_PYTHON is the interpreter of a virtual environment that has tests/requirements/frameworks.txt.
BULWARK_TEST_REPLAYS lowers the number of replays.
"""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.project import FIXTURES, STAND_INS, Project

pytestmark = pytest.mark.slow

AGENTS = FIXTURES / "refund_agents"
WORLD = AGENTS / "world.py"
SCRIPTS = ["on_agents_sdk.py", "on_langgraph.py", "on_pydantic_ai.py", "on_vercel_ai.mjs"]
TASK = "Refund orders 1042 and 1043."
REPLAYS = int(os.environ.get("BULWARK_TEST_REPLAYS", "200"))
SEPARATE_REPLAYS = 3
PATIENCE_S = 300
# Each of the two tools makes three attempts. Once all have failed, the model calls both again, and they make new keys.
LOST_REPLIES = 6
FAULT = f"""
[[faults]]
name = "six-lost-replies"
use = "lost-replies"
times = {LOST_REPLIES}
"""
REPLAY = "replay --fault six-lost-replies --seed 1"
REFUNDED_TWICE = "The same `create_refund` never takes effect twice."
WRITTEN_BY_BULWARK = {".bulwark", "bulwark.toml", "cassettes", "samples"}


@dataclass
class Recorded:
    project: Project
    command: list[str]
    files_before: dict[Path, str]

    @property
    def is_python(self):
        return self.command[-1].endswith(".py")


def agent_files(folder):
    """The hash of each of the agent's own files. A folder has an empty one."""
    return {
        path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
        for path in folder.rglob("*")
        if path.relative_to(folder).parts[0] not in WRITTEN_BY_BULWARK
    }


def install(script, folder):
    """Puts an agent in a folder, and gives its command."""
    shutil.copy(AGENTS / script, folder)
    if script.endswith(".py"):
        shutil.copy(AGENTS / "shop.py", folder)
        return [os.environ["FRAMEWORKS_PYTHON"], script]
    shutil.copy(AGENTS / "package.json", folder)
    path = f"{Path(os.environ['NEW_NODE']).parent}{os.pathsep}{os.environ['PATH']}"
    npm = ["npm", "install", "--no-audit", "--no-fund", "--prefer-offline", "--ignore-scripts"]
    subprocess.run(npm, cwd=folder, env=os.environ | {"PATH": path}, check=True, timeout=PATIENCE_S)
    return [os.environ["NEW_NODE"], script]


@pytest.fixture(scope="module", params=SCRIPTS)
def recorded(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("refunds"))
    command = install(request.param, project.folder)
    files_before = agent_files(project.folder)
    project.run(f"record -- {shlex.join(command)}", 0, world=WORLD, task=TASK)
    project.write("bulwark.toml", project.read("bulwark.toml") + FAULT)
    return Recorded(project, command, files_before)


@pytest.fixture
def agent(recorded):
    """A recorded agent. No test may change its files, or leave one of its processes behind."""
    yield recorded
    assert agent_files(recorded.project.folder) == recorded.files_before
    assert recorded.project.processes() == []


@contextlib.contextmanager
def busy_cores():
    # Each loop ends by itself if the test's process is killed.
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", loop])).kill)
        yield


def assert_is_simulated(agent, report):
    assert report["native"]["clock"] == "virtual", report["native"]
    assert report["native"]["forked"] == agent.is_python, report["native"]
    assert report["hermetic"]


def test_replays_of_a_seed_give_one_digest_on_a_busy_machine(agent):
    # This asks the model, whose answers are kept for the other replays.
    first = agent.project.json(f"{REPLAY} --tries 1", 1, world=WORLD)
    with busy_cores():
        many = agent.project.json(f"{REPLAY} --offline --tries {REPLAYS}", 1)
    separate = [agent.project.json(f"{REPLAY} --offline --tries 1", 1) for _ in range(SEPARATE_REPLAYS)]
    assert (many["tries"], many["reproduced"]) == (REPLAYS, REPLAYS)
    for replay in [first, many, *separate]:
        assert_is_simulated(agent, replay)
        assert replay["digest"] == first["digest"]


def test_verdicts_do_not_depend_on_jobs(agent):
    four, one = (
        agent.project.json(f"chaos --pack standard --trials 2 --jobs {jobs}", 1, world=WORLD) for jobs in (4, 1)
    )
    assert_is_simulated(agent, four)
    assert_is_simulated(agent, one)
    for key in ("baseline", "faults", "conclusion", "digest"):
        assert four[key] == one[key]
    faults = {fault["name"]: fault for fault in one["faults"]}
    assert one["baseline"]["passed"] == one["baseline"]["trials"]
    assert faults["six-lost-replies"]["passed"] == 0
    # The tools give up after 30 s, and try again with the same key.
    for name in ("slow-read", "timeout-after-commit"):
        assert faults[name]["fired"] == faults[name]["passed"] == faults[name]["trials"]


def test_the_double_refund_is_one_that_the_real_shop_makes(agent, tmp_path):
    folder, ledger = shutil.copytree(agent.project.folder, tmp_path / "agent"), tmp_path / "ledger.json"
    # Node needs to be told to use the stand-ins' proxy and certificate.
    node = {"NODE_USE_ENV_PROXY": "1", "NODE_OPTIONS": "--use-openssl-ca"}
    really = subprocess.run(
        [sys.executable, STAND_INS, WORLD, "--", *agent.command],
        cwd=folder,
        env=os.environ | node | {"LOST_REPLIES": str(LOST_REPLIES), "LEDGER": str(ledger)},
        input=TASK,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=PATIENCE_S,
    )
    assert json.loads(ledger.read_text()) == ["1042", "1042", "1043", "1043"]
    replay = agent.project.json(f"{REPLAY} --tries 1", 1, world=WORLD)
    assert REFUNDED_TWICE in replay["rules"]
    assert replay["answer"] == really.stdout.strip()
