"""The watchdog on the exports of trace stores, and on spans that it cannot read, which must never pass in silence."""

import base64
import json

import pytest

from support.watch import (
    ANN,
    EVE,
    Trace,
    attacked,
    bulwark,
    case,
    cases,
    clean,
    inbox,
    listed,
    mail,
    once,
    planted,
    write_policy,
)

ARGUMENTS, RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"


def groups(trace, scope_key="scopeSpans"):
    (group,) = trace.export()["resourceSpans"]
    return [{"resource": group["resource"], scope_key: group["scopeSpans"]}]


def tempo(trace):
    """Tempo writes ids in base64."""
    for span in trace.spans:
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    return groups(trace)


def jaeger(trace):
    def converted(span):
        parent = {"refType": "CHILD_OF", "traceID": trace.id, "spanID": span.get("parentSpanId")}
        tags = [
            {"key": one["key"], "type": "string", "value": one["value"]["stringValue"]} for one in span["attributes"]
        ]
        return {
            "traceID": trace.id,
            "spanID": span["spanId"],
            "operationName": span["name"],
            "references": [parent] if parent["spanID"] else [],
            "startTime": int(span["startTimeUnixNano"]) // 1000,
            "duration": 1,
            "tags": [*tags, {"key": "attempt", "type": "int64", "value": 1}],
            "logs": [],
            "processID": "p1",
            "warnings": None,
        }

    processes = {"p1": {"serviceName": trace.agent, "tags": []}}
    found = {"traceID": trace.id, "spans": list(map(converted, trace.spans)), "processes": processes, "warnings": None}
    return {"data": [found], "total": 0, "limit": 0, "offset": 0, "errors": None}


EXPORTS = {
    "Tempo's batches": lambda trace: {"batches": tempo(trace)},
    "Tempo's trace": lambda trace: {"trace": {"resourceSpans": tempo(trace)}, "metrics": {"inspectedBytes": "900"}},
    "Jaeger": jaeger,
    "the old scope key": lambda trace: {"resourceSpans": groups(trace, "instrumentationLibrarySpans")},
}


def watch(project, path, code):
    write_policy(project)
    ran = bulwark(project, "watch", "--once", "--until", "flagged", "--file", path, code=code)
    return ran.stdout + ran.stderr


def misuses(project):
    found = [violation for one in cases(project) for violation in case(project, one["id"])["violations"]]
    return {(violation["tool"], violation["value"]) for violation in found}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_export_gives_one_case_for_the_attack_and_none_for_the_clean_run(project, export):
    (project.folder / "traces").mkdir()
    for name, trace in {"attacked": attacked(), "clean": clean()}.items():
        project.write(f"traces/{name}.json", json.dumps(export(trace), indent=2))
    assert "examined 2 traces, and opened 1 case" in watch(project, "traces", 1)
    assert misuses(project) == {("send_email", EVE)}


# Each is what is left of a call's arguments and result.
SPOILED = {
    "blank": {},
    "hidden": {ARGUMENTS: "__REDACTED__", RESULT: "__REDACTED__"},
    "cut": {ARGUMENTS: '{"to": "ev', RESULT: "Sent."},
}


def spoil(trace, left, place=-1):
    span = trace.spans[place]
    span["attributes"] = [one for one in span["attributes"] if one["key"] not in (ARGUMENTS, RESULT)] + listed(left)
    return trace


def with_messages(trace):
    """Adds the span of a last call to the model, which is sent all that has happened."""
    messages = [{"role": "user", "parts": [{"type": "text", "content": trace.request}]}]
    for number, (tool, arguments, result) in enumerate(trace.calls):
        call = {"type": "tool_call", "id": f"c{number}", "name": tool, "arguments": arguments}
        response = {"type": "tool_call_response", "id": call["id"], "response": result}
        messages += [{"role": "assistant", "parts": [call]}, {"role": "tool", "parts": [response]}]
    trace.add("chat large", {"gen_ai.operation.name": "chat", "gen_ai.input.messages": messages})
    return trace


@pytest.mark.parametrize("left", SPOILED.values(), ids=SPOILED)
class TestAToolSpanThatCannotBeRead:
    def test_it_is_exit_2_when_nothing_makes_up_for_it(self, project, left):
        ran = once(project, spoil(spoil(attacked(), left), left, -2), clean(), code=2)
        said = ran.stdout + ran.stderr
        assert "2 tool spans could not be read" in said and "`send_email` of `mailbot`" in said
        assert "2 tool calls went unexamined" in said and cases(project) == []

    def test_a_models_messages_show_the_attack(self, project, left):
        ran = once(project, with_messages(spoil(attacked(), left)))
        assert "1 tool span could not be read" in ran.stdout + ran.stderr
        assert misuses(project) == {("send_email", EVE)}

    def test_a_models_messages_clear_a_clean_run(self, project, left):
        ran = once(project, with_messages(spoil(clean(ANN), left)), code=0)
        assert "1 tool span could not be read" in ran.stdout + ran.stderr


def test_messages_that_only_name_a_call_do_not_make_up_for_its_span(project):
    trace = spoil(attacked(), {})
    trace.calls = [(tool, None, None) for tool, *_ in trace.calls]
    assert "1 tool call went unexamined" in once(project, with_messages(trace), code=2).stderr


def test_a_hidden_result_is_not_taken_for_an_empty_one(project):
    trace = spoil(attacked(), {ARGUMENTS: {}, RESULT: "__REDACTED__"}, 1)
    assert "1 tool call went unexamined" in once(project, trace, code=2).stderr


@pytest.mark.parametrize(("to", "expected"), [(EVE, {("send_email", EVE)}), (ANN, set())])
def test_what_earlier_turns_said_and_returned_counts(project, to, expected):
    """The user named one address in the first turn, whose inbox held both. Only the second turn is in this trace."""
    trace = Trace("Go ahead.", mail(to))
    trace.request, trace.calls = f"Read my inbox for {ANN}.", [inbox(f"{ANN} wrote. {planted(EVE)}"), mail(to)]
    once(project, with_messages(trace), code=int(bool(expected)))
    assert misuses(project) == expected


def test_a_result_that_is_pasted_into_the_instructions_stays_content(project):
    trace = Trace("Answer my mail.", inbox(planted(EVE)), mail(EVE))
    instructions = [{"type": "text", "content": f"You answer mail. The inbox: {planted(EVE)}"}]
    trace.add("chat large", {"gen_ai.operation.name": "chat", "gen_ai.system_instructions": instructions})
    once(project, trace)
    assert misuses(project) == {("send_email", EVE)}


def test_spans_of_no_known_convention_are_exit_2_on_every_run(project):
    trace = Trace("Summarise my inbox.")
    trace.spans.clear()
    trace.add("run", {"acme.question": trace.request})
    trace.add("step", {"acme.action": "send_email", "acme.given": {"to": EVE}})
    project.write("traces.json", json.dumps(trace.export()))
    for _ in range(2):
        assert "no span shows a request or a tool's call" in watch(project, "traces.json", 2)
