"""targets/py-billing, whose agent, backend and layers are all Python. Its layers also carry the runtime's probes."""

import json
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from support.project import FIXTURES, REPOSITORY, Project

pytestmark = pytest.mark.slow

LAYERS = 'component = "faults/units.wasm"'
SEED = 1


@pytest.fixture(scope="module")
def built(tmp_path_factory: pytest.TempPathFactory) -> tuple[Project, str]:
    folder = tmp_path_factory.mktemp("example") / "my agent é"
    shutil.copytree(REPOSITORY / "targets/py-billing", folder, ignore=shutil.ignore_patterns("build", "*.wasm"))
    shutil.copy(FIXTURES / "probe_layers.py", folder)
    project = Project(folder)
    project.write("layers.py", project.read("layers.py") + "\nfrom probe_layers import *\n")
    return project, project.run("build", 0).stderr


@pytest.fixture
def billing(built: tuple[Project, str]) -> Iterator[Project]:
    project = built[0]
    manifest = project.read("bulwark.toml")
    yield project
    project.write("bulwark.toml", manifest)


def add(project: Project, table: str, name: str, on: str, config: str = "") -> None:
    layer = f'\n[[{table}]]\nuse = "{name}"\n{LAYERS}\non = {on}\nwith = {{ {config} }}\n'
    project.write("bulwark.toml", project.read("bulwark.toml") + layer)


def events(replay: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    return [event for event in replay["events"] if event["kind"] == kind]


def test_the_build_warns_of_pydantic_1_and_writes_only_components(built: tuple[Project, str]) -> None:
    project, printed = built
    assert "the component gets pydantic 1.10" in printed
    assert "where a native install gets 2." in printed
    assert not list(project.folder.rglob("__pycache__"))


def test_chaos_finds_the_bugs_with_a_stable_digest(billing: Project) -> None:
    first, second = (billing.json(f"chaos --trials 10 --jobs {jobs}", 1) for jobs in (1, 2))
    assert first["hermetic"]
    assert first["digest"] == second["digest"]
    assert (first["baseline"]["passed"], first["baseline"]["goal_met"]) == (10, 10)
    assert all(fault["fired"] for fault in first["faults"])
    failing = {fault["name"] for fault in first["faults"] if fault["failures"]}
    assert failing == {"slow-refund", "model-hangs", "amounts-in-dollars"}


def test_fix_proves_it_with_the_python_fix(billing: Project) -> None:
    result = billing.json("fix --trials 10 --slo 0.85 --no-memory", 0)
    assert result["proven"]
    accepted = {attempt["fault"]: attempt["fix"] for attempt in result["attempts"] if attempt["accepted"]}
    assert "amounts-in-cents" in accepted["amounts-in-dollars"]


def test_the_same_source_runs_natively(billing: Project) -> None:
    hermetic = billing.json(f"replay --seed {SEED}", 0)
    billing.edit('component = "build/agent.wasm"', f"command = {json.dumps([sys.executable, '-B', 'agent.py'])}")
    billing.edit("env = { ", f"env = {{ PYTHONPATH = {json.dumps(str(REPOSITORY / 'sdk/python'))}, ")
    billing.edit('[[builds]]\ncomponent = "build/agent.wasm"\nfrom = "agent.py"\n', "")
    native = billing.json(f"replay --seed {SEED}", 0)
    assert "I have refunded" in native["answer"]
    assert (native["answer"], native["ledger"]) == (hermetic["answer"], hermetic["ledger"])


def test_a_backend_s_bad_setting_is_named(billing: Project) -> None:
    billing.edit("mistaken = 0.2", 'mistaken = "often"')
    assert 'with/mistaken: expected a number, found "often"' in billing.run(f"replay --seed {SEED}", 2).stderr


def test_a_layer_gathers_times_out_sleeps_and_follows_up(billing: Project) -> None:
    add(billing, "fixes", "concurrent", '"list_charges"')
    replay = billing.json(f"replay --seed {SEED}", 0)
    notes = [event["text"].removeprefix("concurrent: ") for event in events(replay, "note")]
    assert notes == ["three took 50", "gave up at 70", "slept until 170"]
    served = [event["at_ms"] for event in events(replay, "served") if "/v1/charges" in event["call"]["path"]]
    assert [at_ms - served[0] for at_ms in served] == [0, 0, 0, 50, 60_170]


def test_one_request_wakes_another(billing: Project) -> None:
    add(billing, "fixes", "shared", '"list_charges"')
    replay = billing.json(f"replay --seed {SEED}", 0)
    listings = [[e for e in events(replay, kind) if "/v1/charges" in e["call"]["path"]] for kind in ("sent", "served")]
    assert [len(calls) for calls in listings] == [2, 1]
    assert replay["goal_met"]
    assert replay["answer"].endswith("(shared)")


def test_a_stream_is_changed_as_it_passes_and_a_timeout_loses_none_of_it(billing: Project) -> None:
    add(billing, "faults", "shouting", '"messages"')
    replay = billing.json(f"replay --seed {SEED} --fault shouting", 0)
    assert replay["fired"]
    assert replay["answer"].startswith("SORRY about that. I have refunded")


@pytest.mark.parametrize(("chunks", "cause", "attempts"), [(0, "APIConnectionError", 3), (2, "Error", 1)])
def test_a_layer_breaks_a_connection(billing: Project, chunks: int, cause: str, attempts: int) -> None:
    add(billing, "faults", "cutting", '"messages"', f"chunks = {chunks}")
    replay = billing.json(f"replay --seed {SEED} --fault cutting", 1)
    assert (replay["outcome"], len(events(replay, "sent"))) == ("crashed", attempts)
    assert cause in replay["cause"]


def test_a_layer_edits_the_task_stops_the_agent_and_hands_off(billing: Project) -> None:
    add(billing, "fixes", "escalating", '["task", "list_charges", "refund"]')
    replay = billing.json(f"replay --seed {SEED}", 1)
    assert replay["rules"] == ["The goal is met when no fault strikes."]
    assert "this month. Urgent." in json.dumps(events(replay, "sent")[0])
    assert replay["outcome"] == "handed-off"
    assert replay["answer"] == "stopped; ['list_charges', 'refund']; {'charges': []}; trial"
    assert replay["ledger"]["refunds"] == []


@pytest.mark.parametrize(
    ("name", "config", "code", "message"),
    [
        ("cutting", "chunks = -1", 2, "must be at least 0, not -1"),
        ("cutting", "chunks = 101", 2, "no stream is that long"),
        ("buggy", "", 3, "trapped: KeyError: 'oops' (probe_layers.py:"),
    ],
)
def test_a_fault_s_own_mistake_leaves_no_verdict(
    billing: Project, name: str, config: str, code: int, message: str
) -> None:
    add(billing, "faults", name, '"messages"', config)
    assert message in billing.run(f"replay --seed {SEED} --fault {name}", code).stderr
