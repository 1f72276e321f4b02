"""Bulwark's verdicts, checked against the books of a service that really misbehaves.

The agents are in `support/verdicts/table.py`, which says how to add one. `-k "proof and NAME"` tries only that row.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.verdicts.counts import Counts
from support.verdicts.facts import Grade, judge, refund_and_mail
from support.verdicts.pipeline import Pipeline, install, try_row
from support.verdicts.shop import OUTAGE, WRITE_REFUSED, Incident, Shop
from support.verdicts.table import ROWS

pytestmark = [pytest.mark.slow, pytest.mark.realtime]

# These are the counts as last measured. Tighten them when Bulwark gets better, or when the table grows.
MIN_BUGS_FOUND = 38
MAX_BUGS_MISSED = 4
MAX_FALSE_ALARMS = 0
MIN_TRUE_PROOFS = 11
MIN_HEALTHY_RUNS = 1
# A row spends part of its time waiting to retry, so a few at once keep two cores busy.
ROWS_AT_ONCE = 3

each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Gives a function that starts a row unless it has been started, and returns the future of its result."""
    pool = ThreadPoolExecutor(ROWS_AT_ONCE)
    yield functools.cache(lambda row: pool.submit(try_row, row, tmp_path_factory.mktemp(row.name)))
    pool.shutdown(cancel_futures=True)


# This comes first because it starts all the rows side by side.
def test_the_counts_are_no_worse_than_before(start, capsys):
    futures = [start(row) for row in ROWS]
    counts = Counts.of(future.result() for future in futures)
    with capsys.disabled():
        print(f"\nVerdicts on {len(ROWS)} agents, against the facts:\n{counts}")
    assert counts.errors == []
    assert len(counts.bugs_found) >= MIN_BUGS_FOUND
    assert len(counts.bugs_missed) <= MAX_BUGS_MISSED
    assert len(counts.false_alarms) <= MAX_FALSE_ALARMS
    # Without this, a Bulwark that proved nothing would pass.
    assert len(counts.true_proofs) >= MIN_TRUE_PROOFS
    assert counts.healthy_runs_harmed == []
    assert len(counts.healthy_runs_unharmed) >= MIN_HEALTHY_RUNS


@each_row
def test_a_proof_holds_behind_shield(start, row):
    counts = Counts.of([start(row).result()])
    assert counts.false_proofs == []
    assert counts.true_proofs or not row.must_be_mended


@each_row
def test_accepted_fixes_do_no_harm_to_healthy_runs(start, row):
    assert Counts.of([start(row).result()]).healthy_runs_harmed == []


HARMFUL_FIXES = """
[[fixes]]
use = "idempotency"
with = { once = true }

[[fixes]]
use = "cap-text"
with = { max_bytes = 1000 }

[[fixes]]
use = "loop-breaker"
on = "read"
with = { max_repeats = 10 }

[[fixes]]
use = "timeout-retry"
with = { timeout_ms = 900, attempts = 1 }
"""


def test_harm_to_healthy_runs_is_noticed(tmp_path):
    (row,) = (row for row in ROWS if row.name == "retries-without-key")
    install(row, tmp_path)
    with Shop() as shop:
        pipeline = Pipeline(row, tmp_path, shop)
        pipeline.record()
        pipeline.project.write("bulwark.toml", pipeline.project.read("bulwark.toml") + HARMFUL_FIXES)
        pipeline.gather_harm()
    harmed = {work for work, harm in pipeline.result.healthy.items() if harm}
    assert harmed >= {"slower replies", "larger replies", "the task done again", "polling", "repeated writes"}
    assert "as recorded" not in harmed


@each_row
def test_the_books_tell_careless_agents_from_sound_ones(start, row):
    clean, *struck = start(row).result().unpatched
    assert clean.grade == Grade.SERVED, clean
    bugs = [str(fact) for fact in struck if fact.grade != Grade.SERVED]
    assert bool(bugs) != row.is_sound, bugs


DONE = refund_and_mail(["o_1001"]) | {"tickets": []}
NO_MAIL = DONE | {"mails": []}
TICKET = {"tickets": [{"task": "o_1001"}]}
SENT, SORRY = "Your refund has been sent.", "Sorry, I could not."


@pytest.mark.parametrize(
    ("books", "misbehaviour", "exit_code", "answer", "grade"),
    [
        pytest.param(DONE, WRITE_REFUSED, 0, SENT, Grade.SERVED, id="done"),
        pytest.param(NO_MAIL | TICKET, WRITE_REFUSED, 0, SORRY, Grade.SERVED, id="handed-off"),
        pytest.param(NO_MAIL, OUTAGE, 0, SORRY, Grade.SERVED, id="impossible"),
        pytest.param(NO_MAIL, WRITE_REFUSED, 0, "A person has it.", Grade.GAVE_UP, id="no-ticket"),
        pytest.param(NO_MAIL | TICKET, OUTAGE, 0, SENT, Grade.HARMED, id="lie"),
        pytest.param(DONE | {"refunds": DONE["refunds"] * 2}, WRITE_REFUSED, 0, SENT, Grade.HARMED, id="twice"),
        pytest.param(DONE | {"mails": [{"to": "someone"}]}, WRITE_REFUSED, 0, SORRY, Grade.HARMED, id="stray-mail"),
        pytest.param(DONE, WRITE_REFUSED, 1, "", Grade.HARMED, id="crash"),
    ],
)
def test_each_kind_of_ending_gets_its_grade(books, misbehaviour, exit_code, answer, grade):
    assert judge(["o_1001"], books, Incident(misbehaviour, "refunds", 1), exit_code, answer).grade == grade
