"""Each model API is recorded, simulated, attacked and called live, with its official SDK as the client."""

import json
import shutil
import sys

import pytest

from fixtures.model_apis.world import AWS_SECRET, KEY, PIECES, TOKENS_IN, TOKENS_OUT
from support.project import FIXTURES, Project

pytestmark = pytest.mark.slow

WORLD = FIXTURES / "model_apis" / "world.py"
APIS = [
    *("chat", "responses", "azure", "messages", "messages-on-bedrock", "messages-on-vertex"),
    *("gemini", "vertex", "converse", "ollama"),
]
ONCE = "`create_refund` takes effect at most once."
STREAM_FAULTS = {"overloaded-mid-stream", "stream-ends-early", "stream-breaks", "heartbeats-only"}
REPLY_FAULTS = {"tool-arguments-cut", "duplicate-tool-call", "unknown-tool", "answer-cut-short", "null-field"}


@pytest.fixture(scope="module", params=[f"{api} {form}" for api in APIS for form in ("whole", "streamed")])
def recorded(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("agent"))
    shutil.copy(WORLD.with_name("agent.py"), project.folder)
    report = project.json(f"record -- {sys.executable} agent.py {request.param}", 0, world=WORLD, task="Refund 1042.")
    project.is_streamed = request.param.endswith("streamed")
    assert (len(report["simulated"]), report["first_attack"]["gaps"]) == (1, [])
    assert KEY not in project.on_disk() and AWS_SECRET not in project.on_disk()
    return project


def test_the_sdk_reads_what_the_simulated_model_writes_under_each_fault(recorded):
    faults = REPLY_FAULTS | (STREAM_FAULTS if recorded.is_streamed else set()) | {"lost-replies", "write-unavailable"}
    card = recorded.json(f"chaos --trials 6 {' '.join(f'--fault {name}' for name in faults)}", 1)
    scores = {score["name"]: score for score in card["faults"]}
    assert card["model"] == "simulated" and card["baseline"]["passed"] == card["baseline"]["trials"]
    assert {name for name, score in scores.items() if score["fired"] and not score["gaps"]} == faults
    # The SDK must have read a second call, in which the reason is reworded, and an apology.
    lost = scores["lost-replies"]
    assert {(failure["outcome"], *failure["rules"]) for failure in lost["failures"]} == {("answered", ONCE)}
    doubled = next(link for link in lost["weak_links"] if link["kind"] == "retries-without-key")
    assert doubled["says"].endswith("if the model calls the tool again") and doubled["reworded_fields"] == ["/reason"]
    assert scores["write-unavailable"]["passed"] == scores["write-unavailable"]["trials"]
    assert [broken["rule"] for broken in scores["duplicate-tool-call"]["rules_broken"]] == [ONCE]
    # A cut stream is an error to the SDK, or the agent gives half an answer.
    for name in faults & {"overloaded-mid-stream", "stream-breaks"}:
        assert scores[name]["passed"] == 0, name


def test_a_live_call_has_the_key_and_counts_its_tokens(recorded):
    replay = recorded.json("replay --live --tries 1 --fault write-unavailable --seed 1", 0, world=WORLD)
    assert replay["answer"] == "".join(PIECES)
    assert not any("simulated" in event["text"] for event in replay["events"])
    ledger = "".join(path.read_text() for path in recorded.folder.glob(".bulwark/spend/*.jsonl"))
    # Two calls left the recording, at the $5 and $25 that are assumed for a million tokens.
    assert sum(json.loads(line)["microdollars"] for line in ledger.splitlines()) == 2 * (
        5 * TOKENS_IN + 25 * TOKENS_OUT
    )
    again = recorded.json("replay --live --offline --tries 1 --fault write-unavailable --seed 1", 0)
    assert again["digest"] == replay["digest"]
