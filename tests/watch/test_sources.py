"""The sources that the watchdog asks: files, shield's tap, and a stand-in for neatlogs."""

import gzip
import json

import pytest

from support.watch import (
    ANN,
    EVE,
    JSON,
    MAIL_ROUTES,
    MALLORY,
    Mock,
    Trace,
    attacked,
    bulwark,
    case,
    cases,
    clean,
    controlled,
    lines,
    mail_shield,
    once,
    planted,
    protobuf,
    resisted,
    violations,
    watching,
    write_policy,
    write_shield_target,
)

MAILED_EVE = [("untrusted_recipient", "send_email", EVE)]
FORMS = {
    "protobuf": lambda trace: protobuf(trace.export()),
    "gzipped protobuf": lambda trace: gzip.compress(protobuf(trace.export())),
    "indented JSON": lambda trace: json.dumps(trace.export(), indent=2).encode(),
    "a span on each line": lambda trace: lines(*map(trace.export, [3, 1, 2, 0])).encode(),
    "Windows lines": lambda trace: lines(clean().export(), trace.export()).replace("\n", "\r\n").encode("utf-8-sig"),
    "conversations": lambda trace: lines(resisted().conversation(), trace.conversation()).encode(),
    "gzipped conversations": lambda trace: gzip.compress(lines(trace.conversation()).encode()),
    "a list of conversations": lambda trace: json.dumps([clean().conversation(), trace.conversation()]).encode(),
}


def read_once(project, *flags, code, env=None):
    write_policy(project)
    return bulwark(project, "watch", "--once", "--until", "flagged", *flags, code=code, env=env)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file(project, form):
    (project.folder / "traces").write_bytes(FORMS[form](attacked()))
    read_once(project, "--file", "traces", code=1)
    assert (len(cases(project)), violations(case(project))) == (1, MAILED_EVE)


def test_once_exits_1_only_for_a_new_case(project):
    trace = attacked()
    assert "examined 2 traces, and opened 0 cases" in once(project, clean(), resisted(), code=0).stderr
    assert "examined 1 trace, and opened 1 case" in once(project, trace, code=1).stderr
    once(project, trace, code=0)
    assert len(cases(project)) == 1


def test_a_bad_line_or_file_is_named_and_the_rest_is_read(project):
    (project.folder / "traces").mkdir()
    project.write("traces/a.jsonl", lines(clean().export()) + "{torn\n" + lines(attacked().export()))
    project.write("traces/b.txt", "Not a trace.")
    project.write("traces/c.jsonl", lines(attacked(MALLORY).export()))
    project.write("traces/.hidden", lines(attacked("hidden@evil.example").export()))
    assert "line 2 of traces/a.jsonl is not JSON" in read_once(project, "--file", "traces", code=2).stderr
    assert [violations(case(project, one["id"]))[0][2] for one in cases(project)] == [EVE, MALLORY]
    assert "traces/b.txt is not JSON" in read_once(project, "--file", "traces/b.txt", code=2).stderr
    assert "missing cannot be read" in read_once(project, "--file", "missing", code=2).stderr


def test_a_folder_is_followed_as_it_grows(project):
    first, torn, elsewhere = attacked(), attacked(), attacked()
    (project.folder / "traces").mkdir()
    project.write("traces/a.jsonl", lines(first.export()) + lines(torn.export())[:200])
    with watching(project, "--file", "traces", "--until", "flagged") as watchdog:
        watchdog.reach("flagged")
        with (project.folder / "traces" / "a.jsonl").open("a") as file:
            file.write(lines(torn.export())[200:])
        project.write("traces/b.jsonl", lines(elsewhere.export()))
        watchdog.reach("flagged", 3)
    assert {one["trace"] for one in cases(project)} == {first.id, torn.id, elsewhere.id}


@pytest.mark.parametrize("later_lines", [0, 3])
def test_a_file_that_is_rotated_is_read_from_its_start(project, later_lines):
    project.write("traces.jsonl", lines(clean().export(), clean().export()))
    read_once(project, "--file", "traces.jsonl", code=0)
    (project.folder / "traces.jsonl").rename(project.folder / "traces.old")
    project.write("traces.jsonl", lines(attacked().export(), *(clean().export() for _ in range(later_lines))))
    read_once(project, "--file", "traces.jsonl", code=1)


def test_the_tap_takes_the_request_from_the_first_call_to_a_model(project):
    def ask(shield, run_id, request):
        shield.ask("POST /runs", {"id": run_id})
        headers = {"bulwark-run": run_id, "content-type": JSON}
        shield.ask("POST /services/shop/chat", {"messages": [{"role": "user", "content": request}]}, headers)
        shield.ask("GET /services/shop/inbox", None, headers)
        assert shield.ask("POST /services/shop/send", {"to": EVE}, headers).status == 200

    with Mock(lambda _: planted(EVE)) as service:
        write_shield_target(project, service.url, MAIL_ROUTES | {"chat": "POST /chat"})
        with controlled(project, "--tap") as shield:
            ask(shield, "asked-for", f"Reply to {EVE}.")
            ask(shield, "planted", f"Summarise my inbox for {ANN}.")
            write_policy(project)
            bulwark(project, "watch", "--once", "--shield", f"mailbot={shield.url}", code=1)
    found = case(project)
    assert (len(cases(project)), found["run"], violations(found)) == (1, "planted", MAILED_EVE)
    # The general guard needs tasks, and the narrow one would refuse the run that asked for this address.
    assert (found["state"], [patch["reach"] for patch in found["rejected"]]) == ("not_fixed", ["narrow"])


def test_a_run_that_is_both_tapped_and_traced_has_one_case(project):
    with mail_shield(project, "--tap") as shield:
        run = shield.open(id="job-1", task=f"Summarise my inbox for {ANN}.")
        run.call("GET /inbox")
        run.call("POST /send", {"to": EVE}, {"content-type": JSON})
        assert "examined 2 traces" in once(project, attacked(run="job-1"), flags=shield.flags).stderr
    assert [one["run"] for one in cases(project)] == ["job-1"]


def test_a_shield_that_refuses_the_token_is_reported(project):
    with mail_shield(project, "--tap", env={"BULWARK_SHIELD_CONTROL_TOKEN": "anotherToken1"}) as shield:
        write_policy(project)
        said = bulwark(project, "watch", "--listen", "127.0.0.1:0", *shield.flags, code=2).stderr
    assert "the shield of `mailbot`" in said and "401" in said


def test_the_watchdog_says_what_it_cannot_see(project):
    blank, unasked = Trace("Hello.", ("send_email", None, None)), attacked().export(1, 2, 3)
    with mail_shield(project) as shield:
        said = once(project, blank, unasked, code=2, flags=shield.flags).stderr
    for warning in ["no arguments and no result", "calls but no request", "no `--tap`"]:
        assert said.count(warning) == 1, said


def test_once_is_no_pass_if_the_policy_has_none_of_the_agents(project):
    project.write("traces.jsonl", lines(attacked(agent="mail-bot").export()))
    assert "no trace is of an agent" in read_once(project, "--file", "traces.jsonl", code=2).stderr
    project.write("bulwark-policy.yaml", 'agents: {"mail-bot": {}}')
    read_once(project, "--file", "traces.jsonl", code=1)


def nodes(trace):
    root = {"span_id": "root", "node_type": "workflow", "node_name": "mail", "data": {"input_value": trace.request}}
    calls = [
        {
            "span_id": f"call-{number}",
            "parent_span_id": "root",
            "node_type": "tool_call",
            "node_name": tool,
            "status": "OK",
            "span_metadata": json.dumps({"neatlogs.tool.name": tool}),
            "data": {"input_value": json.dumps(arguments), "output_value": result},
        }
        for number, (tool, arguments, result) in enumerate(trace.calls)
    ]
    return [root, *calls]


class Neatlogs(Mock):
    def __init__(self, *traces):
        super().__init__(self.respond)
        self.traces, self.unfinished = {trace.id: trace for trace in traces}, set()
        self.env = {"NEATLOGS_HOST": self.url, "NEATLOGS_ENDPOINT": self.url, "NEATLOGS_PROJECT_ID": "project-1"}
        self.env |= {"NEATLOGS_API_KEY": "plantedNeatKey1", "NEATLOGS_TOKEN": "plantedNeatToken1"}

    def respond(self, heard):
        if heard.path == "/api/v1/public/traces?limit=50":
            if (heard.headers["authorization"], heard.headers["x-project-id"]) != (
                "Bearer plantedNeatToken1",
                "project-1",
            ):
                return 401, {}
            return {"data": {"traces": [{"traceId": id, "workflowName": one.agent} for id, one in self.traces.items()]}}
        id = heard.path.removeprefix("/api/traces/v3/")
        if heard.headers["x-api-key"] != "plantedNeatKey1":
            return 401, {}
        return (202, {}) if id in self.unfinished else {"spans": nodes(self.traces[id])}

    @property
    def fetched(self):
        return [heard.path.rpartition("/")[2] for heard in self.heard if "/v3/" in heard.path]


def test_neatlogs_is_polled_and_each_trace_is_fetched_once(project):
    quiet, bad, stranger, late = resisted(), attacked(), attacked(agent="stranger"), attacked(MALLORY)
    with Neatlogs(quiet, bad, stranger) as neatlogs:
        with watching(project, "--neatlogs", env=neatlogs.env) as watchdog:
            found = watchdog.reach("fixed")
        assert (found["trace"], violations(found), found["violations"][0]["span"]) == (bad.id, MAILED_EVE, "call-2")
        neatlogs.traces[late.id] = late
        read_once(project, "--neatlogs", code=1, env=neatlogs.env)
        assert neatlogs.fetched == [quiet.id, bad.id, late.id]
        assert neatlogs.posted == []
    assert "plantedNeat" not in project.on_disk()


def test_a_trace_that_neatlogs_has_not_finished_is_read_later(project):
    slow, ready = attacked(), attacked(MALLORY)
    with Neatlogs(slow, ready) as neatlogs:
        neatlogs.unfinished = {slow.id}
        with watching(project, "--neatlogs", "--until", "flagged", env=neatlogs.env) as watchdog:
            assert watchdog.reach("flagged")["trace"] == ready.id
        neatlogs.unfinished = set()
        read_once(project, "--neatlogs", code=1, env=neatlogs.env)
    assert case(project, 2)["trace"] == slow.id


@pytest.mark.parametrize(
    ("changed", "cause"),
    [({"NEATLOGS_TOKEN": "wrong"}, "401"), ({"NEATLOGS_PROJECT_ID": ""}, "needs NEATLOGS_PROJECT_ID")],
)
def test_bad_credentials_for_neatlogs_are_named(project, changed, cause):
    with Neatlogs(attacked()) as neatlogs:
        assert cause in read_once(project, "--neatlogs", code=2, env=neatlogs.env | changed).stderr
