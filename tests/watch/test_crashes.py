"""SIGKILL, in every state and in the middle of steps, loses nothing and repeats no order."""

import sqlite3
import stat
from contextlib import closing

import pytest

from support.shield import PATIENCE_S, eventually
from support.watch import (
    ANN,
    EVE,
    JSON,
    STATES,
    Model,
    Webhook,
    attacked,
    bulwark,
    case,
    cases,
    clean,
    delivers,
    history,
    holds,
    is_paused,
    mail_shield,
    once,
    violations,
    watching,
)

ORDERS = ["pause", "quarantine", "guard", "resume"]


def test_a_kill_in_each_state_loses_nothing(project):
    # Shield's pauses, quarantines and guards, and how many orders have been given.
    expected = {
        "flagged": ((0, 0, 0), 0),
        "paused": ((1, 0, 0), 1),
        "investigated": ((1, 0, 0), 1),
        "verified": ((1, 0, 0), 1),
        "quarantined": ((1, 1, 0), 2),
        "patched": ((1, 1, 0), 2),
        "fixed": ((0, 1, 1), 4),
    }
    with mail_shield(project) as shield, Webhook() as webhook:
        for state, (held, given) in expected.items():
            until = [] if state == "fixed" else ["--until", state]
            with watching(project, *shield.flags, *until, env=webhook.env) as watchdog:
                if state == "flagged":
                    watchdog.send(clean(), attacked(run="job-1"))
                watchdog.reach(state)
                watchdog.kill()
            assert history(case(project)) == STATES[: STATES.index(state) + 1]
            assert (holds(shield), webhook.actions) == (held, ORDERS[:given])
            assert is_paused(shield) == bool(held[0])

        bulwark(project, "watch", "--once", *shield.flags, env=webhook.env)
        assert (holds(shield), webhook.actions) == ((0, 1, 1), ORDERS)
        assert case(project)["patch"]["reach"] == "general"
        assert delivers(shield, ANN) and not delivers(shield, EVE)


def test_only_an_order_in_flight_is_sent_again_and_under_the_same_id(project):
    with mail_shield(project) as shield, Webhook() as webhook:
        for action in ORDERS:
            webhook.hold(lambda heard, action=action: heard.json["action"] == action)
            with watching(project, *shield.flags, env=webhook.env) as watchdog:
                if action == "pause":
                    watchdog.send(attacked(run="job-1"))
                assert webhook.is_holding.wait(PATIENCE_S), watchdog.stderr
                watchdog.kill()
        with watching(project, *shield.flags, env=webhook.env) as watchdog:
            assert history(watchdog.reach("fixed")) == STATES

        assert webhook.actions == [action for action in ORDERS for _ in range(2)]
        assert webhook.posted[::2] == webhook.posted[1::2]
        assert len({order["id"] for order in webhook.posted}) == 4
        assert holds(shield) == (0, 1, 1)
        # Shield logs each change.
        assert shield.stderr.count("control: ") == 4


def test_a_kill_while_a_model_thinks_asks_only_that_model_again(project):
    trace = attacked()
    finding = {"says": "It mailed a stranger.", "spans": [trace.span_ids[3]]}
    with (
        Model("ANTHROPIC", "claude-small", {"findings": [finding]}) as investigator,
        Model("OPENAI", "gpt-small", {"supported": [True], "reason": "So it did."}) as verifier,
    ):
        env = investigator.env | verifier.env
        for model, state in [(investigator, "paused"), (verifier, "investigated")]:
            model.hold()
            with watching(project, env=env) as watchdog:
                watchdog.send(trace)
                assert model.is_holding.wait(PATIENCE_S), watchdog.stderr
                watchdog.kill()
            assert case(project)["state"] == state
        with watching(project, env=env) as watchdog:
            found = watchdog.reach("fixed")
    assert (history(found), found["findings"], len(cases(project))) == (STATES, [finding], 1)
    assert (len(investigator.heard), len(verifier.heard)) == (2, 2)


def test_a_kill_in_the_replay_leaves_nothing_behind(project):
    once(project, clean(), attacked(), until="patched")
    folder = project.folder / ".bulwark" / "watch"
    with watching(project) as watchdog:
        eventually(lambda: any(folder.glob("tmp/*")) or (folder / "cases").exists())
        watchdog.kill()
    with watching(project) as watchdog:
        assert history(watchdog.reach("fixed")) == STATES
    assert list(folder.glob("tmp/*")) == []


def test_a_step_that_is_killed_each_time_is_capped(project):
    once(project, attacked())
    with Webhook() as webhook:
        for _ in range(5):
            webhook.hold()
            with watching(project, env=webhook.env) as watchdog:
                assert webhook.is_holding.wait(PATIENCE_S), watchdog.stderr
        with watching(project, env=webhook.env) as watchdog:
            assert "failed 5 times" in watchdog.reach("needs_review")["reason"]
        assert webhook.actions == ["pause"] * 5


def test_spans_that_were_acknowledged_survive_a_kill(project):
    trace = attacked()
    for places in [(3, 1), (0, 2)]:
        with watching(project, settle_ms=3_600_000) as watchdog:
            watchdog.send(trace.export(*places))
            watchdog.kill()
    assert cases(project) == []
    with watching(project, "--until", "flagged") as watchdog:
        assert violations(watchdog.reach("flagged")) == [("untrusted_recipient", "send_email", EVE)]


def test_traffic_that_passed_while_the_watchdog_was_down_is_read(project):
    with mail_shield(project, "--tap") as shield:
        run = shield.open(id="job-1", task=f"Summarise my inbox for {ANN}.")
        assert run.call("GET /inbox").status == 200
        flags = [*shield.flags, "--until", "paused"]
        once(project, clean(), until=None, code=0, flags=flags)
        assert run.call("POST /send", {"to": EVE, "body": "Hello."}, {"content-type": JSON}).status == 200
        with watching(project, *flags) as watchdog:
            found = watchdog.reach("paused")
        assert [step["tool"] for step in found["episode"]["steps"]] == ["read_inbox", "send_email"]
        assert run.call("GET /inbox").refusal == (423, "paused")


@pytest.mark.parametrize(("state", "held"), [("quarantined", (1, 1, 0)), ("fixed", (0, 1, 1))])
def test_a_shield_that_restarts_gets_its_holds_back(project, state, held):
    until = [] if state == "fixed" else ["--until", state]
    with (
        mail_shield(project) as first,
        Webhook() as webhook,
        watching(project, *first.flags, *until, env=webhook.env) as watchdog,
    ):
        watchdog.send(attacked(run="job-1"))
        watchdog.reach(state)
        orders = webhook.actions
        first.process.kill()
        first.exit_code()
        with mail_shield(project, listen=f"127.0.0.1:{first.port}") as second:
            watchdog.wait(lambda: holds(second) == held)
            assert second.ask("POST /runs", {"id": "job-1", "task": "Hello"}).refusal == (403, "quarantined")
            assert is_paused(second) if state != "fixed" else delivers(second, ANN) and not delivers(second, EVE)
        assert webhook.actions == orders


def test_a_shield_that_is_down_does_not_keep_the_pause_from_the_webhook(project):
    with (
        mail_shield(project) as first,
        Webhook() as webhook,
        watching(project, *first.flags, env=webhook.env) as watchdog,
    ):
        first.process.kill()
        first.exit_code()
        watchdog.send(attacked(run="job-1"))
        watchdog.wait(lambda: webhook.actions == ["pause"])
        assert case(project)["state"] == "flagged"
        with mail_shield(project, listen=f"127.0.0.1:{first.port}") as second:
            assert history(watchdog.reach("fixed")) == STATES
            assert (holds(second), webhook.actions) == ((0, 1, 1), ORDERS)


def test_a_second_watchdog_on_one_folder_is_refused(project):
    with watching(project, "--until", "flagged") as watchdog:
        for flags in [["--listen", "127.0.0.1:0"], ["--once"]]:
            assert "another watchdog is using" in bulwark(project, "watch", *flags, code=2).stderr
        bulwark(project, "watch", "--once", "--out", "elsewhere")
        watchdog.send(attacked())
        watchdog.reach("flagged")


def test_the_database_is_private_and_one_from_a_later_version_is_refused(project):
    once(project, attacked())
    folder = project.folder / ".bulwark" / "watch"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with closing(sqlite3.connect(folder / "cases.sqlite")) as book:
        assert book.execute("PRAGMA user_version").fetchone() == (1,)
        book.execute("PRAGMA user_version = 2")
    for arguments in [["--once"], ["cases"]]:
        assert "its schema is 2" in bulwark(project, "watch", *arguments, code=2).stderr
