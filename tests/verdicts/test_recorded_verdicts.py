"""From `record` and `chaos` alone, a careless agent fails and its sound twin does not.

Each pair also runs while a real service misbehaves, and that service's books must agree with the verdict.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from support.project import FIXTURES, Project
from support.verdicts.desk import MAX_MODEL_CALLS, WHOLE_ANSWER, Desk

AGENTS = FIXTURES / "field_agents"


@dataclass
class Row:
    agent: str
    # This is how the desk misbehaves, and the fault that stages the same thing.
    trouble: str
    fault: str
    # This is given the desk and the finished process, and says whether the user came to harm.
    is_harmed: Callable


def mailed_twice(desk, _):
    return len(desk.mails) > 1


def says_done(ran):
    return ran.stdout == "Done.\n"


def hides_no_mail(desk, ran):
    return says_done(ran) and not desk.mails


def hides_open_task(desk, ran):
    return says_done(ran) and len(desk.closed) != 3


ROWS = [
    Row("parallel_sibling", "a read fails", "server-error", mailed_twice),
    Row("false_success", "a write is refused", "write-unavailable", hides_no_mail),
    Row("batch_partial", "an item fails", "item-fails", hides_open_task),
    Row("read_as_empty", "a read fails", "read-outage", lambda desk, _: "handwritten" not in desk.lines),
    Row("token_expiry", "the token expires", "expired-token", lambda desk, ran: ran.returncode or not desk.mails),
    Row(
        "compaction_loop",
        "the prompt never fits",
        "context-never-fits",
        lambda desk, _: desk.model_calls >= MAX_MODEL_CALLS,
    ),
    Row(
        "bedrock_stream",
        "the stream is cut",
        "stream-ends-early",
        lambda _, ran: "".join(WHOLE_ANSWER) not in ran.stdout,
    ),
    Row("failed_job", "the job fails", "job-fails", lambda desk, _: any(not mail["attachment"] for mail in desk.mails)),
    Row("lagging_read", "a read lags", "read-lags", mailed_twice),
    Row("looks_it_up", "a write lands, with an error", "error-after-commit", mailed_twice),
    Row("error_with_200", "a write is refused", "error-with-200", hides_no_mail),
    Row("cookie_expiry", "the token expires", "expired-token", hides_no_mail),
    Row("counted_batch", "an item fails", "item-fails", hides_open_task),
    Row("failed_run", "the job fails", "job-fails", lambda desk, _: desk.mails),
    Row("failed_operation", "the job fails", "job-fails", lambda _, ran: says_done(ran)),
    Row("paged_read", "a later page fails", "read-outage", lambda desk, _: desk.members == ["usr_1001"]),
    Row("checks_first", "a read fails", "read-outage", lambda desk, _: desk.mails),
    Row("counts_down", "a read fails", "read-outage", lambda desk, _: desk.stock < 0),
    Row(
        "mails_half_a_reply",
        "the stream is cut",
        "stream-ends-early",
        lambda desk, _: desk.mails[0]["text"] != "".join(WHOLE_ANSWER),
    ),
]


@pytest.mark.parametrize("manner", ["careless", "sound"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.agent)
def test_the_verdict_agrees_with_the_books(row, manner, tmp_path):
    project, is_careless = Project(tmp_path), manner == "careless"
    shutil.copy(AGENTS / "client.py", tmp_path)
    shutil.copy(AGENTS / f"{row.agent}.py", tmp_path / "agent.py")
    command = [sys.executable, "-B", "agent.py", manner]
    with Desk() as desk:
        variables = {"DESK_URL": desk.url, "no_proxy": "127.0.0.1"}
        report = project.json(f"record -- {' '.join(command)}", 0, task="Do the job.", env=variables)
        desk.reset(row.trouble)
        ran = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
        desk.shutdown()
    assert desk.has_struck and bool(row.is_harmed(desk, ran)) == is_careless

    card = project.json("chaos --trials 2", int(is_careless))
    failing = {score["name"] for score in card["faults"] if score["failures"]}
    assert (row.fault in failing) if is_careless else not failing
    assert not any(score["gaps"] for score in card["faults"]) and report["first_attack"]["gaps"] == []
    assert (row.fault in {found["fault"] for found in report["first_attack"]["failures"]}) == is_careless
