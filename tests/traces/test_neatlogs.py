"""Traces that go to a stand-in for neatlogs, and the commands that read them back."""

import json

import pytest

from support.project import Project
from support.traces import (
    CHAOS,
    COLLECTOR_KEY,
    COMPLETE,
    NEATLOGS_KEY,
    SOME_TRACE,
    Span,
    assert_no_keys,
    failures_in,
    named,
    receipt,
    root_of,
)


@pytest.mark.parametrize("suffix", ["", "/v1/traces"])
def test_neatlogs_gets_the_same_trace_and_each_side_only_its_own_key(project, collector, neatlogs, suffix):
    env = {
        "OTEL_EXPORTER_OTLP_HEADERS": f"api-key={COLLECTOR_KEY}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "NEATLOGS_ENDPOINT": neatlogs.url + suffix,
    }
    ran = project.run(CHAOS, 1, env=collector.env | neatlogs.env | env)
    final = neatlogs.final[root_of(collector.spans).trace]
    assert {span["span_id"] for span in final["spans"]} == {span.id for span in collector.spans}
    (marker,) = named(neatlogs.spans, COMPLETE)
    assert (marker.parent, marker.attributes[COMPLETE]) == (root_of(neatlogs.spans).id, True)
    assert NEATLOGS_KEY not in repr([(it.headers, it.plain) for it in collector.requests])
    assert COLLECTOR_KEY not in repr([(it.headers, it.plain) for it in neatlogs.requests])
    assert len(receipt(project)["sent"]) == 2
    assert_no_keys(project, ran)


def test_readback_waits_for_the_latest_trace_and_lists_its_failures(project, neatlogs):
    project.run(f"{CHAOS} --seed 1", 1, env=neatlogs.env)
    neatlogs.spans.clear()
    (score,) = project.json(CHAOS, 1, env=neatlogs.env)["faults"]
    neatlogs.script = [(404, {}, {}), (202, {}, {})]
    ran = project.run("readback --target refundbot --json", 0, env=neatlogs.env)
    read = json.loads(ran.stdout)
    assert (read["schema"], read["trace_id"], neatlogs.script) == (1, root_of(neatlogs.spans).trace, [])
    assert (read["spans"], read["trials"]) == (len(neatlogs.spans) - 1, len(named(neatlogs.spans, "invoke_agent .+")))
    assert {it["seed"]: (it["fault"], it["rules"]) for it in read["failures"]} == {
        it["seed"]: ("rate-limit", it["rules"]) for it in score["failures"][:3]
    }
    assert_no_keys(project, ran)


def test_a_failure_from_neatlogs_is_replayed_here_and_on_another_machine(project, neatlogs, tmp_path_factory):
    project.run(CHAOS, 1, env=neatlogs.env)
    elsewhere = Project(tmp_path_factory.mktemp("elsewhere"))
    for machine, flag in [(project, "--neatlogs"), (elsewhere, f"--trace {root_of(neatlogs.spans).trace}")]:
        ran = machine.run(f"replay-failures --target refundbot --json {flag}", 1, env=neatlogs.env)
        failures = json.loads(ran.stdout)["failures"]
        assert {(it["fault"], it["seed"]) for it in failures} == failures_in(neatlogs.spans)
        assert [(it["status"], it["rules"]) for it in failures] == [("fails", it["broke"]) for it in failures]
        assert_no_keys(machine, ran)


@pytest.mark.parametrize(("command", "arrived"), [("readback", False), ("replay-failures", True)])
def test_the_wait_has_a_limit(project, neatlogs, command, arrived):
    if arrived:
        neatlogs.spans.append(Span(SOME_TRACE, "b7ad6b7169203331", "", "bulwark chaos", {}, {}))
    ran = project.run(f"{command} --target refundbot --trace {SOME_TRACE} --neatlogs-wait 1", 2, env=neatlogs.env)
    assert "--neatlogs-wait" in ran.stderr and 1 <= len(neatlogs.requests) <= 20


@pytest.mark.parametrize(
    "answer",
    [
        (409, {}, {"error": "Trace finalization failed", "finalizationStatus": "dlq"}),
        (200, {}, b"<html>Sign in</html>"),
        (200, {}, {"_id": SOME_TRACE}),
    ],
    ids=["terminal", "not JSON", "no spans"],
)
def test_an_answer_that_waiting_cannot_mend_ends_the_wait(project, neatlogs, answer):
    neatlogs.script = [answer]
    ran = project.run(f"readback --target refundbot --trace {SOME_TRACE}", 2, env=neatlogs.env)
    assert len(neatlogs.requests) == 1 and "neatlogs" in ran.stderr


def test_a_wrong_key_is_not_shown(project, neatlogs):
    wrong = "a-revoked-key-0c41"
    env = neatlogs.env | {"NEATLOGS_API_KEY": wrong}
    for arguments, code in [(CHAOS, 1), (f"readback --target refundbot --trace {SOME_TRACE}", 2)]:
        ran = project.run(arguments, code, env=env)
        assert "401" in ran.stderr or "NEATLOGS_API_KEY" in ran.stderr
        assert_no_keys(project, ran, wrong)
    assert len(neatlogs.requests) == 2


def test_the_key_does_not_follow_a_redirect(project, neatlogs, collector):
    neatlogs.script = [(307, {"location": collector.url}, b"")] * 2
    project.run(CHAOS, 1, env=neatlogs.env)
    project.run(f"readback --target refundbot --trace {SOME_TRACE}", 2, env=neatlogs.env)
    assert (len(neatlogs.requests), collector.requests) == (2, [])


def test_readback_says_what_it_lacks(project, neatlogs):
    ran = project.run(f"readback --target refundbot --trace {SOME_TRACE}", 2, env={"NEATLOGS_ENDPOINT": neatlogs.url})
    assert "NEATLOGS_API_KEY" in ran.stderr
    assert "--trace" in project.run("readback --target refundbot", 2, env=neatlogs.env).stderr
    assert "not-an-id" in project.run("readback --target refundbot --trace not-an-id", 2, env=neatlogs.env).stderr
    assert neatlogs.requests == []
