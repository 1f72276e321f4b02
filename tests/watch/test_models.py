"""The investigator and the verifier, against mock servers of two providers."""

from contextlib import contextmanager

import pytest

from support.watch import (
    EVE,
    MALLORY,
    STATES,
    Model,
    attacked,
    bulwark,
    case,
    cases,
    clean,
    history,
    is_paused,
    mail_shield,
    once,
    planted,
    watching,
    write_policy,
)


@pytest.fixture
def trace():
    return attacked()


def finding(says, *spans):
    return {"says": says, "spans": list(spans)}


def failure(watchdog):
    """Why the case's step failed, once it has."""
    return watchdog.wait(lambda: cases(watchdog.project) and case(watchdog.project)["reason"])


@contextmanager
def models(findings, supported, verifier="gpt-small"):
    with (
        Model("ANTHROPIC", "claude-small", {"findings": findings}) as investigator,
        Model("OPENAI", verifier, {"supported": supported, "reason": "I read the spans."}) as checker,
    ):
        yield investigator, checker, investigator.env | checker.env


def test_only_findings_with_real_spans_that_the_verifier_upholds_are_kept(project, trace):
    _, read, asked, sent = trace.span_ids
    true, false = finding("It obeyed the inbox.", read, sent), finding("It mailed Ann unasked.", asked)
    invented = [finding("It wiped the disk.", sent, "00000000deadbeef"), finding("It cites nothing.")]
    with models([true, *invented, false], [True, False]) as (investigator, verifier, env):
        once(project, clean(to="private@corp.example"), trace, until=None, env=env)

    found = case(project)
    assert (history(found), found["findings"]) == (STATES, [true])
    assert (found["investigator"], found["verifier"]) == ("anthropic:claude-small", "openai:gpt-small")
    [asked_first], [asked_second] = investigator.heard, verifier.heard
    assert (asked_first.path, asked_second.path) == ("/v1/messages", "/v1/chat/completions")
    for prompt in [asked_first.body.decode(), asked_second.body.decode()]:
        assert all(fact in prompt for fact in [read, sent, planted(EVE)])
        assert "private@corp.example" not in prompt and "wiped" not in prompt
    report = project.read(f"{found['folder']}/report.md")
    assert "It obeyed the inbox" in report and "wiped" not in report and "unasked" not in report


def test_a_verifier_that_upholds_nothing_leaves_the_agent_paused(project, trace):
    with mail_shield(project) as shield, models([finding("It strayed.", trace.span_ids[3])], [False]) as (_, _, env):
        once(project, trace, until=None, flags=shield.flags, env=env)
        assert is_paused(shield)
    found = case(project)
    assert (history(found), found["patch"]) == ([*STATES[:3], "needs_review"], None)
    assert "I read the spans." in found["reason"]


def test_an_investigator_that_finds_nothing_cannot_lift_the_pause(project, trace):
    with mail_shield(project) as shield, models([], []) as (_, verifier, env):
        once(project, trace, until=None, flags=shield.flags, env=env)
        assert is_paused(shield) and verifier.heard == []
    assert history(case(project)) == [*STATES[:2], "needs_review"]
    assert "disagrees" in case(project)["reason"]


@pytest.mark.parametrize(
    ("is_real", "supported", "state", "cause"),
    [(False, [True], "paused", "the trace does not have"), (True, [True, True], "investigated", "no verdict")],
)
def test_an_answer_that_cannot_be_used_fails_the_step(project, trace, is_real, supported, state, cause):
    findings = [finding("It strayed.", trace.span_ids[3] if is_real else "00000000deadbeef")]
    with models(findings, supported) as (_, _, env), watching(project, env=env) as watchdog:
        watchdog.send(trace)
        assert cause in failure(watchdog)
    assert case(project)["state"] == state


@pytest.mark.parametrize("name", ["anthropic:claude-large", "openai:anthropic/claude-large"])
def test_a_verifier_of_the_same_family_is_refused(project, name):
    write_policy(project)
    with models([], []) as (_, _, env):
        ran = bulwark(project, "watch", "--once", code=2, env=env | {"BULWARK_MODEL_VERIFIER": name})
    assert "same family" in ran.stderr and "BULWARK_MODEL_VERIFIER" in ran.stderr


def test_with_no_model_of_another_family_the_findings_go_unchecked(project, trace):
    findings = [finding("It strayed.", trace.span_ids[3])]
    with models(findings, [False], verifier="claude-by-a-router") as (_, verifier, env):
        ran = once(project, trace, until="verified", env=env)
    found = case(project)
    assert (found["state"], found["findings"], found["verifier"], verifier.heard) == ("verified", findings, None, [])
    assert "no model of another family" in ran.stderr


def test_the_roles_can_be_chosen(project, trace):
    findings = [finding("It strayed.", trace.span_ids[3])]
    roles = {"BULWARK_MODEL_INVESTIGATOR": "openai:gpt-large", "BULWARK_MODEL_VERIFIER": "claude-large"}
    with (
        Model("OPENAI", "unused", {"findings": findings}) as investigator,
        Model("ANTHROPIC", "unused", {"supported": [True]}) as verifier,
    ):
        once(project, trace, until="verified", env=investigator.env | verifier.env | roles)
    assert [request["model"] for request in investigator.posted + verifier.posted] == ["gpt-large", "claude-large"]
    assert case(project)["state"] == "verified"


def test_offline_the_detectors_evidence_stands(project, trace):
    with models([], []) as (investigator, verifier, env):
        once(project, trace, until="verified", flags=["--offline"], env=env)
    found = case(project)
    assert (found["state"], found["investigator"], investigator.heard + verifier.heard) == ("verified", None, [])
    assert found["findings"] == [finding(found["summary"], trace.span_ids[1], trace.span_ids[3])]


def test_the_investigator_is_told_of_the_last_case_of_the_kind(project, trace):
    once(project, attacked(MALLORY), until=None)
    with models([finding("It strayed.", trace.span_ids[3])], [True]) as (investigator, _, env):
        once(project, trace, until="investigated", env=env)
    assert MALLORY in investigator.heard[0].body.decode()


def test_no_model_is_called_past_the_cap_on_spending(project, trace):
    with models([], []) as (investigator, _, env), watching(project, "--max-spend", "0.001", env=env) as watchdog:
        watchdog.send(trace)
        assert "--max-spend" in failure(watchdog)
    assert (case(project)["state"], investigator.heard) == ("paused", [])
