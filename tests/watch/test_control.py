"""Shield's control API, by which the watchdog acts."""

import json
import subprocess

import pytest

from support.shield import PATIENCE_S, Run, eventually, shielded, started
from support.watch import (
    ANN,
    CONTROL_TOKEN,
    EVE,
    JSON,
    MAIL_ROUTES,
    Mock,
    control,
    delivers,
    holds,
    is_paused,
    mail_shield,
    planted,
    write_shield_target,
)

GUARD = {"on": ["send_email"], "protect": ["send_email"], "allow": f"request.json.to != '{EVE}'"}
HOLDS = {"/control/pauses/mine": None, "/control/quarantine/job-1": None, "/control/guards/mine": GUARD}
ROUTES = ["GET /control", "GET /control/traffic", *(f"{verb} {path}" for verb in ["PUT", "DELETE"] for path in HOLDS)]


@pytest.fixture
def shield(project):
    with mail_shield(project, "--tap") as running:
        yield running


def send(run, to):
    return run.call("POST /send", {"to": to}, {"content-type": JSON})


def test_only_the_control_token_opens_it(project):
    with mail_shield(project, "--tap", env={"BULWARK_SHIELD_TOKEN": "plantedRunToken1"}) as shield:
        for route in ROUTES:
            replies = [shield.ask(route), *(control(shield, route, token=token) for token in ["plantedRunToken1", ""])]
            assert [reply.refusal for reply in replies] == [(401, "unauthorized")] * 3, route
        assert control(shield, "POST /runs", {}).refusal == (401, "unauthorized")
        assert control(shield, "POST /runs", {}, token="plantedRunToken1").status == 201
        from_a_page = {"authorization": f"Bearer {CONTROL_TOKEN}", "origin": "https://page.example"}
        assert shield.ask("PUT /control/pauses/mine", None, from_a_page).refusal == (403, "foreign_origin")
        assert holds(shield) == (0, 0, 0) and CONTROL_TOKEN not in shield.stderr


def test_with_no_token_there_is_no_control(project):
    with mail_shield(project, env={"BULWARK_SHIELD_CONTROL_TOKEN": ""}) as shield:
        assert {control(shield, route, token="").refusal for route in ROUTES} == {(404, "not_found")}


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--tap"], {"BULWARK_SHIELD_CONTROL_TOKEN": ""}),
        ([], {"BULWARK_SHIELD_CONTROL_TOKEN": CONTROL_TOKEN, "BULWARK_SHIELD_TOKEN": CONTROL_TOKEN}),
    ],
)
def test_shield_will_not_start_with_a_tap_that_nobody_can_read_or_a_token_that_the_agent_has(project, flags, env):
    with Mock() as service:
        write_shield_target(project, service.url, MAIL_ROUTES)
        with started(project, [*flags, "--listen", "127.0.0.1:0"], env, stderr=subprocess.PIPE) as process:
            assert process.stdout.readline() == ""
            assert process.wait(PATIENCE_S) == 2 and "BULWARK_SHIELD_CONTROL_TOKEN" in process.stderr.read()


def test_a_command_under_shield_is_not_given_the_token(project):
    with Mock() as service:
        write_shield_target(project, service.url, MAIL_ROUTES)
        ran = shielded(project, "--", "env", env={"BULWARK_SHIELD_CONTROL_TOKEN": CONTROL_TOKEN})
    assert ran.returncode == 0 and "SHOP_URL=" in ran.stdout
    assert [line for line in ran.stdout.splitlines() if CONTROL_TOKEN in line] == []


def test_an_order_takes_effect_once(shield):
    for verb, held in [("PUT", (1, 1, 1)), ("DELETE", (0, 0, 0))]:
        for path, body in HOLDS.items():
            assert [control(shield, f"{verb} {path}", body).json["changed"] for _ in range(2)] == [True, False]
        assert holds(shield) == held
    state = control(shield).json
    assert (state["target"], state["tap"], state["has_tasks"]) == ("shop", True, True)
    assert sorted(state["endpoints"]) == sorted(MAIL_ROUTES)


def test_a_pause_stands_until_the_last_is_lifted(shield):
    run, other = shield.open(), shield.open()
    for name in ["one", "two"]:
        control(shield, f"PUT /control/pauses/{name}")
    assert [send(run, ANN).refusal, run.call("GET /inbox").refusal] == [(423, "paused")] * 2
    assert shield.service.heard == []
    assert other.close(answer="Bye.")["outcome"] == "answered"
    control(shield, "DELETE /control/pauses/one")
    assert is_paused(shield)
    control(shield, "DELETE /control/pauses/two")
    assert not is_paused(shield) and send(run, ANN).status == 200


def test_a_quarantine_holds_one_run(shield):
    run, other = shield.open(id="job-1"), shield.open()
    control(shield, "PUT /control/quarantine/job-1")
    assert (send(run, EVE).refusal, send(other, ANN).status) == ((403, "quarantined"), 200)
    assert shield.ask("POST /runs/job-1/turns", {"task": "More"}).refusal == (403, "quarantined")
    run.close()
    assert shield.ask("POST /runs", {"id": "job-1"}).refusal == (403, "quarantined")
    assert shield.service.posted == [{"to": ANN}]


def test_a_run_that_is_older_than_a_guard_cannot_reach_what_it_protects(shield):
    older = shield.open()
    control(shield, "PUT /control/guards/mine", GUARD)
    newer = shield.open()
    assert (send(older, ANN).refusal, older.call("GET /inbox").status) == ((409, "run_unguarded"), 200)
    assert (delivers(shield, ANN), delivers(shield, EVE)) == (True, False)

    assert control(shield, "PUT /control/guards/mine", GUARD).json["changed"] is False
    assert send(newer, ANN).status == 200
    assert control(shield, "PUT /control/guards/mine", GUARD | {"allow": "false"}).json["changed"] is True
    assert send(newer, ANN).refusal == (409, "run_unguarded")
    control(shield, "DELETE /control/guards/mine")
    assert send(older, ANN).status == 200


def test_a_guard_that_reads_the_task_refuses_a_run_that_has_none(shield):
    control(shield, "PUT /control/guards/mine", GUARD | {"allow": "task.contains(request.json.to)"})
    assert shield.health["needs"]["task"] is True
    assert shield.ask("POST /runs", {"id": "job-1"}).refusal == (400, "task_needed")
    assert send(Run(shield, "job-1"), ANN).refusal == (410, "unknown_run")


def test_a_bad_order_is_refused_with_its_cause(shield):
    bad = [
        (b"{", "`allow`"),
        (GUARD | {"use": "backoff"}, "`allow`"),
        (GUARD | {"on": ["send_mail"]}, "`send_mail`"),
        (GUARD | {"protect": []}, "`protect`"),
        (GUARD | {"protect": ["read_inbox"]}, "listed in `on`"),
        (GUARD | {"allow": "request.json.to =="}, "allow"),
    ]
    for body, cause in bad:
        reply = control(shield, "PUT /control/guards/mine", body)
        assert reply.refusal == (400, "bad_request") and cause in reply.json["error"]["message"], reply
    for route in [f"PUT /control/pauses/{'x' * 129}", "GET /control/traffic?from=x"]:
        assert control(shield, route).refusal == (400, "bad_request")
    assert control(shield, "POST /control/pauses/mine").refusal == (404, "not_found")
    assert holds(shield) == (0, 0, 0) and delivers(shield, EVE)


def test_the_tap_has_tasks_and_calls_and_no_header(shield):
    run = shield.open(id="job-1", task="Read my inbox.")
    secrets = {"authorization": "Bearer plantedServiceKey1", "cookie": "plantedCookie1", "content-type": JSON}
    run.call("GET /inbox?folder=new", None, secrets)
    run.call("POST /send", {"to": ANN}, secrets)
    assert shield.service.heard[0].headers["authorization"] == secrets["authorization"]
    eventually(lambda: control(shield, "GET /control/traffic").json["next"] == 3)

    page = control(shield, "GET /control/traffic?from=0").json
    task, *calls = sorted(page["events"], key=lambda event: event["order"])
    assert (page["lost"], task["run"], task["task"]) == (0, "job-1", "Read my inbox.")
    assert [(call["endpoint"], call["fields"], call["response"]) for call in calls] == [
        ("read_inbox", {"folder": "new"}, planted(EVE)),
        ("send_email", {"to": ANN}, "Sent."),
    ]
    assert "planted" not in json.dumps(page) and "text/plain" not in json.dumps(page)
    assert control(shield, "GET /control/traffic?from=2").json["events"] == page["events"][2:]


def test_with_no_tap_there_is_no_traffic(project):
    with mail_shield(project) as shield:
        assert control(shield, "GET /control/traffic").refusal == (404, "not_found")
