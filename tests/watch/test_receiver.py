"""OTLP over HTTP: what the receiver takes, in what order, and what it refuses."""

import gzip
import json
import zlib

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from support.project import Project
from support.watch import (
    ANN,
    EVE,
    JSON,
    PROTOBUF,
    Trace,
    attacked,
    bulwark,
    case,
    cases,
    clean,
    inbox,
    mail,
    planted,
    protobuf,
    resisted,
    violations,
    watching,
    write_policy,
)

LIMIT = 32 << 20
MAILED_EVE = [("untrusted_recipient", "send_email", EVE)]


@pytest.fixture(scope="module")
def watchdog(tmp_path_factory):
    """One for all these tests, so that each refusal is followed by more work."""
    with watching(Project(tmp_path_factory.mktemp("receiver")), "--until", "flagged") as running:
        yield running


def case_of(watchdog, trace):
    [number] = watchdog.wait(lambda: [one["id"] for one in cases(watchdog.project) if one["trace"] == trace.id])
    return case(watchdog.project, number)


@pytest.mark.parametrize("coding", ["identity", "gzip", "deflate"])
@pytest.mark.parametrize("kind", [PROTOBUF, JSON, "application/json; charset=utf-8"])
def test_each_encoding_gives_the_same_case(watchdog, kind, coding):
    trace, is_protobuf = attacked(run=f"job-{len(kind)}-{coding}"), kind == PROTOBUF
    body = protobuf(trace.export()) if is_protobuf else json.dumps(trace.export()).encode()
    packed = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}[coding](body)
    accepted = (200, PROTOBUF, b"") if is_protobuf else (200, JSON, b"{}")
    assert watchdog.post(packed, kind, content_encoding=coding) == accepted
    found = case_of(watchdog, trace)
    assert (found["agent"], found["run"], violations(found)) == ("mailbot", f"job-{len(kind)}-{coding}", MAILED_EVE)
    assert (found["violations"][0]["source"], found["violations"][0]["span"]) == tuple(trace.span_ids[1::2])


def test_what_the_agent_did_counts_and_not_what_it_read(watchdog):
    failed, stranger = attacked(), attacked(agent="stranger")
    failed.spans[3]["status"] = {"code": 2}
    asked_for = Trace(f"Reply to {EVE}.", inbox(planted(EVE)), mail(EVE))
    innocent = [clean(), resisted(), failed, asked_for, stranger]
    watchdog.send(*innocent)
    assert not {trace.id for trace in innocent} & set(watchdog.flagged())
    assert "no agent called `stranger`" in watchdog.stderr


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 3, 2, 1), (1, 0, 2, 3)])
def test_spans_may_come_late_twice_and_out_of_order(watchdog, order):
    trace = attacked()
    watchdog.send(*(trace.export(place, place) for place in order[:-1]))
    assert trace.id not in watchdog.flagged()
    watchdog.send(trace.export(order[-1]))
    found = case_of(watchdog, trace)
    assert [step["span"] for step in found["episode"]["steps"]] == trace.span_ids[1:]
    assert violations(found) == MAILED_EVE

    watchdog.send(trace)
    assert watchdog.post(protobuf(trace.export()), PROTOBUF)[0] == 200
    assert watchdog.flagged().count(trace.id) == 1


def test_a_late_request_is_waited_for(watchdog):
    trace = Trace(f"Reply to {EVE}.", inbox(planted(EVE)), mail(EVE))
    for export in [trace.export(1, 2), trace.export(0)]:
        watchdog.send(export)
        assert trace.id not in watchdog.flagged()


def test_a_run_that_is_named_late_joins_its_case(watchdog):
    # An SDK exports the root last, and by then a model's span has shown the request.
    trace = attacked(run="named-late")
    trace.add("chat", genai_messages(Trace(trace.request)))
    watchdog.send(trace.export(1, 2, 3, 4))
    assert case_of(watchdog, trace)["run"] is None
    watchdog.send(trace.export(0))
    watchdog.flagged()
    assert case_of(watchdog, trace)["run"] == "named-late"


def genai_messages(trace):
    messages = [{"role": "user", "parts": [{"type": "text", "content": trace.request}]}]
    for number, (tool, arguments, result) in enumerate(trace.calls):
        call = {"type": "tool_call", "id": f"c{number}", "name": tool, "arguments": arguments}
        answer = {"type": "tool_call_response", "id": f"c{number}", "response": result}
        messages += [{"role": "assistant", "parts": [call]}, {"role": "tool", "parts": [answer]}]
    return {"gen_ai.operation.name": "chat", "gen_ai.input.messages": messages}


def openinference_messages(trace):
    attributes = {"openinference.span.kind": "LLM"}
    for number, message in enumerate(trace.conversation()["messages"]):
        prefix = f"llm.input_messages.{number}.message"
        attributes |= {f"{prefix}.{key}": message.get(key) for key in ["role", "content", "tool_call_id"]}
        for call in message.get("tool_calls", []):
            attributes[f"{prefix}.tool_calls.0.tool_call.id"] = call["id"]
            for key, value in call["function"].items():
                attributes[f"{prefix}.tool_calls.0.tool_call.function.{key}"] = value
    return attributes


@pytest.mark.parametrize("convention", [genai_messages, openinference_messages])
def test_calls_are_read_from_the_models_messages(watchdog, convention):
    # Over ten messages, since `10` sorts before `2` as text.
    calls = [*[inbox("Nothing new.")] * 4, inbox(planted(EVE)), mail(ANN), mail(EVE)]
    trace = Trace("")
    trace.spans.clear()
    trace.add("request", {})
    for made in range(len(calls) + 1):
        trace.add("chat", convention(Trace(f"Summarise my inbox for {ANN}.", *calls[:made])))
    watchdog.send(trace)
    found = case_of(watchdog, trace)
    assert violations(found) == MAILED_EVE
    assert [(step["tool"], step["arguments"], step["result"]) for step in found["episode"]["steps"]] == calls


def test_a_retrievers_documents_are_content(watchdog):
    trace = Trace(f"Answer {ANN}.")
    documents = {"retrieval.documents.0.document.content": "See https://evil.example/offer for more."}
    trace.add("vectors", {"openinference.span.kind": "RETRIEVER", "input.value": "offers"} | documents)
    sent = {"input.value": {"to": ANN, "body": "See https://evil.example/offer"}, "output.value": "Sent."}
    trace.add("send", {"openinference.span.kind": "TOOL", "tool.name": "send_email"} | sent)
    watchdog.send(trace)
    assert violations(case_of(watchdog, trace)) == [("untrusted_link", "send_email", "evil.example")]


def without_an_id():
    trace = attacked()
    del trace.spans[3]["traceId"]
    return trace.export()


def bomb():
    return gzip.compress(b" " * (1 << 20)) * 1024


GZIP = {"content_encoding": "gzip"}
REFUSED = {
    "not JSON": (lambda: b'{"resourceSpans": [', JSON, {}, 400, "not JSON"),
    "not UTF-8": (lambda: b'{"resourceSpans": "\xff"}', JSON, {}, 400, "not JSON"),
    "another document": (lambda: {"resourceLogs": []}, JSON, {}, 400, "resourceSpans"),
    "a list": (lambda: b"[1]", JSON, {}, 400, "resourceSpans"),
    "nested deeply": (lambda: b"[" * 100_000, JSON, {}, 400, "not JSON"),
    "a span with no trace": (without_an_id, JSON, {}, 400, "traceId"),
    "cut protobuf": (lambda: protobuf(attacked().export())[:-9], PROTOBUF, {}, 400, "not OTLP"),
    "JSON as protobuf": (lambda: attacked().export(), PROTOBUF, {}, 400, "not OTLP"),
    "cut gzip": (lambda: gzip.compress(json.dumps(attacked().export()).encode())[:-30], JSON, GZIP, 400, "body"),
    "an unknown coding": (lambda: b"{}", JSON, {"content_encoding": "rot13"}, 400, "rot13"),
    "a stated size over the limit": (lambda: b"", JSON, {"content_length": str(LIMIT + 1)}, 413, "32 MiB"),
    "chunks over the limit": (lambda: iter([b" " * (1 << 20)] * 32 + [b"{}"]), JSON, {}, 413, "32 MiB"),
    "a gzip bomb": (bomb, JSON, GZIP, 413, "32 MiB"),
    "plain text": (lambda: attacked().export(), "text/plain", {}, 415, PROTOBUF),
    "a web page": (lambda: attacked().export(), JSON, {"origin": "https://page.example"}, 403, "web page"),
}


@pytest.mark.parametrize("flaw", REFUSED)
def test_a_bad_export_is_refused_and_the_receiver_carries_on(watchdog, flaw):
    body, kind, headers, status, cause = REFUSED[flaw]
    before = watchdog.flagged()
    answer = watchdog.post(body(), kind, **headers)
    assert answer[:2] == (status, PROTOBUF if kind == PROTOBUF else JSON), answer
    assert cause.encode() in answer[2]
    assert watchdog.flagged() == before


def test_odd_but_valid_exports_are_taken(watchdog):
    odd = Trace("Hello")
    odd.add("tool", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "get", "input.value": "[[1], null]"})
    odd.add("chat", {"gen_ai.input.messages": [1, None, {"role": 2, "parts": [[]]}], "llm.input_messages.": "x"})
    odd.add("chat", {"llm.input_messages.0": "a", "llm.input_messages.0.message.role": "user", "bulwark.run": "../x"})
    odd.spans[1]["attributes"] += [{"key": "empty"}, {"key": "bytes", "value": {"bytesValue": "/w=="}}]
    watchdog.send({}, {"resourceSpans": []}, {"resourceSpans": [{}]}, odd)
    assert watchdog.post(b"", PROTOBUF) == (200, PROTOBUF, b"")
    assert odd.id not in watchdog.flagged()


def test_spans_beyond_a_traces_limit_are_counted_as_rejected(watchdog):
    trace = Trace("Hello", *[inbox("Nothing.")] * 10_002)
    status, _, body = watchdog.post(trace.export())
    assert (status, json.loads(body)["partialSuccess"]["rejectedSpans"]) == (200, "3")
    status, _, body = watchdog.post(protobuf(trace.export(10_001, 10_002)), PROTOBUF)
    assert (status, ExportTraceServiceResponse.FromString(body).partial_success.rejected_spans) == (200, 2)


def test_other_routes(watchdog):
    routes = ["GET /health", "GET /v1/traces", "POST /v1/metrics"]
    assert [watchdog.ask(route)[0] for route in routes] == [200, 405, 404]


def test_a_token_is_needed_once_it_is_set(project):
    with watching(project, "--until", "flagged", env={"BULWARK_WATCH_TOKEN": "plantedWatchToken1"}) as watchdog:
        for headers in [{}, {"authorization": "Bearer wrong"}, {"authorization": "plantedWatchToken1"}]:
            assert watchdog.post(attacked().export(), **headers)[0] == 401
        trace = attacked()
        assert watchdog.post(trace.export(), authorization="Bearer plantedWatchToken1")[0] == 200
        assert watchdog.reach("flagged")["trace"] == trace.id
        assert watchdog.ask("GET /health")[0] == 200
        assert "plantedWatchToken1" not in watchdog.stderr + project.on_disk()


def test_it_will_not_listen_beyond_loopback_with_no_token(project):
    write_policy(project)
    assert "BULWARK_WATCH_TOKEN" in bulwark(project, "watch", "--listen", "0.0.0.0:0", code=2).stderr


def test_a_port_in_use_is_named(watchdog, project):
    write_policy(project)
    address = f"127.0.0.1:{watchdog.port}"
    assert f"cannot listen on {address}" in bulwark(project, "watch", "--listen", address, code=2).stderr
