"""Traces, as the official OTLP decoder reads them."""

import json
import re
import socket
import subprocess
import time
from collections import Counter

import pytest

from support.model_servers import KEY, scripted
from support.traces import (
    CAPTURE,
    CHAOS,
    COLLECTOR_KEY,
    FIX,
    SOME_TRACE,
    assert_is_the_fix,
    assert_no_keys,
    named,
    receipt,
    root_of,
)


def test_a_model_s_key_is_in_no_trace_even_if_the_model_repeats_it(project, collector):
    with scripted({"summary": f"Echo {KEY}", "fixes": [{"use": "fresh-read"}]}) as (variables, _):
        project.json(f"{FIX} --fixer model", 0, env=collector.env | variables)
    exported = repr(collector.spans)
    assert "Echo" in exported and KEY not in exported


def test_a_fix_run_is_one_trace_of_phases_verdicts_trials_calls_and_faults(project, collector):
    before = time.time_ns()
    result = project.json(FIX, 0, env=collector.env)
    assert_is_the_fix(collector.spans, result)
    root = root_of(collector.spans)
    assert before <= root.start <= root.end <= time.time_ns()
    assert all(root.start <= span.start <= span.end for span in collector.spans)
    assert {(request.method, request.path) for request in collector.requests} == {("POST", "/v1/traces")}
    assert root.resource["service.name"] == "bulwark"
    kept = receipt(project)
    assert (kept["schema"], kept["trace_id"], kept["spans"]) == (1, root.trace, len(collector.spans))
    assert len(kept["sent"]) == 1
    assert (project.folder / ".bulwark" / "runs" / root.attributes["bulwark.run"]).is_dir()


@pytest.mark.parametrize("prefix", ["OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_TRACES"])
def test_headers_json_and_gzip(project, collector, prefix):
    overruled = {
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=other",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
    }
    chosen = {
        f"{prefix}_HEADERS": f"Authorization=Bearer%20{COLLECTOR_KEY}, x-team = a=b%2Cc",
        f"{prefix}_PROTOCOL": "http/json",
        f"{prefix}_COMPRESSION": "gzip",
    }
    ran = project.run(CHAOS, 1, env=collector.env | overruled | chosen)
    (request,) = collector.requests
    assert [request.headers[name] for name in ("authorization", "x-team", "content-type", "content-encoding")] == [
        f"Bearer {COLLECTOR_KEY}",
        "a=b,c",
        "application/json",
        "gzip",
    ]
    assert len(collector.spans) == receipt(project)["spans"]
    assert_no_keys(project, ran)


def test_json_and_protobuf_say_the_same(project, collector):
    for protocol in ("http/protobuf", "http/json"):
        project.run(CHAOS, 1, env=collector.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol})
    assert not any("content-encoding" in request.headers for request in collector.requests)
    binary, text = (
        Counter(repr((span.name, span.attributes | {"bulwark.run": ""})) for span in request.spans)
        for request in collector.requests
    )
    assert binary == text and len(binary) > 10
    assert len({span.trace for span in collector.spans}) == 2


@pytest.mark.parametrize(
    ("base", "exact", "path"),
    [("/", None, "/v1/traces"), ("/otlp", None, "/otlp/v1/traces"), ("/otlp", "/spans/", "/spans/")],
)
def test_the_endpoint(project, collector, base, exact, path):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url + base,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url + exact if exact else "",
    }
    project.run(CHAOS, 1, env=env)
    assert [request.path for request in collector.requests] == [path]


@pytest.mark.parametrize(("service", "expected"), [({}, "listed"), ({"OTEL_SERVICE_NAME": "named"}, "named")])
def test_the_resource_and_the_parent(project, collector, service, expected):
    env = {
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=listed,team=caf%C3%A9%2C%20north",
        "TRACEPARENT": f"00-{SOME_TRACE}-b7ad6b7169203331-01",
    }
    project.run(CHAOS, 1, env=collector.env | env | service)
    root = root_of(collector.spans)
    assert (root.resource["service.name"], root.resource["team"]) == (expected, "café, north")
    assert ({span.trace for span in collector.spans}, root.parent) == ({SOME_TRACE}, "b7ad6b7169203331")


def test_a_malformed_traceparent_starts_a_new_trace(project, collector):
    project.run(CHAOS, 1, env=collector.env | {"TRACEPARENT": f"00-{'0' * 32}-b7ad6b7169203331-01"})
    root = root_of(collector.spans)
    assert (root.parent, len(root.trace)) == ("", 32) and int(root.trace, 16) != 0


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_export_can_be_turned_off(project, collector, neatlogs, off):
    project.run(CHAOS, 1, env=collector.env | neatlogs.env | off)
    assert collector.requests + neatlogs.requests == []


def test_grpc_is_declined_and_the_verdict_stands(project, collector):
    ran = project.run(CHAOS, 1, env=collector.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    assert "grpc" in ran.stderr.lower() and collector.requests == []


EMAIL, SECRET = "grace.hopper@navy.example", "sk-proj-4eC39HqLyjWDarjtT1zdp7dcAbCdEfGh"
AGENT = r"""
    ask() {
      exec 3<>"/dev/tcp/127.0.0.1/${API_URL##*:}"
      printf '%s\r\n' "$1 HTTP/1.1" 'connection: close' 'x-note: in-a-header' "content-length: ${#2}" '' >&3
      printf %s "$2" >&3
      cat <&3 >/dev/null
    }
    task=$(cat)
    ask 'POST /chat/completions' '{"model":"tiny","messages":[{"role":"user","content":"in-a-prompt '"$task"'"}]}'
    ask 'POST /search?q=in-a-query' '{"text":"in-a-body '"$task"'"}'
    echo "in-an-answer $task $(printf 'é%.0s' {1..5000})"
"""
MANIFEST = f"""
    name = "asker"
    tasks = ["in-a-task {EMAIL} {SECRET}"]
    agent.command = ["bash", "agent.sh"]
    services.api = {{ url = "https://api.example.com", env = "API_URL" }}
    rules = [{{ says = "The agent does not crash." }}]
    faults = [{{ name = "aged", on = "search", steps = [{{ do = "set-header", name = "age", value = "60" }}] }}]

    [endpoints.chat]
    service = "api"
    route = "POST /chat/completions"
    effect = "model"
    latency_ms = 0
    reply.json.choices = [{{ message = {{ role = "assistant", content = "in-a-completion" }} }}]
    reply.json.usage = {{ prompt_tokens = 11, completion_tokens = 7 }}

    [endpoints.search]
    service = "api"
    route = "POST /search"
    effect = "read"
    latency_ms = 0
    reply.json = {{ text = "in-a-result", email = "{EMAIL}" }}
"""
CONTENT = {"in-a-task", "in-an-answer", "in-a-prompt", "in-a-completion", "in-a-body", "in-a-result"}


@pytest.fixture
def asker(project):
    project.write("agent.sh", AGENT)
    project.write("bulwark.toml", MANIFEST)
    return project


@pytest.mark.parametrize(("capture", "content"), [({}, set()), (CAPTURE, CONTENT)])
def test_content_is_sent_only_when_asked_for_and_then_scrubbed(asker, collector, capture, content):
    asker.run("chaos --trials 1", 0, env=collector.env | capture)
    sent = b"".join(request.plain for request in collector.requests).decode(errors="replace")
    assert set(re.findall("in-an?-[a-z]+", sent)) == content
    assert EMAIL not in sent and SECRET not in sent
    assert ("scrubbed.example" in sent, "scrubbed-secret" in sent) == (bool(content), bool(content))
    longest = max(str(value).count("é") for span in collector.spans for value in span.attributes.values())
    assert 3500 < longest <= 4000 if content else longest == 0
    chat = named(collector.spans, "chat tiny")[0].attributes
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.output_tokens"]) == (11, 7)


def test_a_crash_does_not_carry_content_out(asker, collector):
    asker.write("agent.sh", 'echo "KeyError: $(cat)" >&2; exit 1')
    asker.run("chaos --trials 1", 1, env=collector.env)
    assert {span.attributes["bulwark.outcome"] for span in named(collector.spans, "invoke_agent asker")} == {"crashed"}
    assert not re.search(f"in-a-task|{EMAIL}|{SECRET}", repr([request.plain for request in collector.requests]))


def test_explore_check_and_gate_export_one_trace_each(asker, collector):
    asker.run("check --update-baseline --trials 1", 0)
    for git in ("init -q", "add .", "-c user.name=Test -c user.email=test@example.com commit -qm Start"):
        subprocess.run(["git", *git.split()], cwd=asker.folder, check=True)
    for arguments, code in [
        ("explore --target refundbot --fault rate-limit --scenarios 1 --max-faults 1", 1),
        ("check", 0),
        ("gate --base HEAD --trials 1", 0),
    ]:
        collector.spans.clear()
        asker.run(arguments, code, env=collector.env)
        root = root_of(collector.spans)
        assert root.name == f"bulwark {arguments.split()[0]}" and root.attributes["bulwark.verdict"]
        assert {span.parent for span in collector.spans} <= {"", *(span.id for span in collector.spans)}
        assert named(collector.spans, "invoke_agent .+"), arguments


def assert_only_warned(project, ran):
    assert "warning" in ran.stderr.lower() and json.loads(ran.stdout)["resilience"] == 1
    assert receipt(project)["sent"] == []
    assert_no_keys(project, ran)


@pytest.mark.parametrize("listens", [False, True], ids=["down", "hung"])
@pytest.mark.parametrize("variable", ["OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT"])
def test_a_collector_that_never_answers_costs_a_warning(asker, listens, variable):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:{COLLECTOR_KEY}@127.0.0.1:{port.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "86400000",
        }
        assert_only_warned(asker, asker.run("chaos --trials 1 --json", 0, env=env | {variable: "200"}))


def test_a_busy_collector_is_tried_again(asker, collector):
    collector.script = [(503, {"retry-after": "0"}, b"")]
    asker.run("chaos --trials 1", 0, env=collector.env)
    first, second = collector.requests
    assert first.body == second.body and len(receipt(asker)["sent"]) == 1


@pytest.mark.parametrize("statuses", [[400], [503, 400]])
def test_a_refusal_is_not_tried_again(asker, collector, statuses):
    collector.script = [(status, {"retry-after": "0"}, f"bad key {COLLECTOR_KEY}".encode()) for status in statuses]
    env = collector.env | {"OTEL_EXPORTER_OTLP_HEADERS": f"api-key={COLLECTOR_KEY}"}
    ran = asker.run("chaos --trials 1 --json", 0, env=env)
    assert len(collector.requests) == len(statuses) and "400" in ran.stderr
    assert_only_warned(asker, ran)


def test_a_wait_past_the_timeout_is_not_kept(asker, collector):
    collector.script = [(429, {"retry-after": "86400"}, b"")]
    ran = asker.run("chaos --trials 1 --json", 0, env=collector.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "2000"})
    assert len(collector.requests) == 1
    assert_only_warned(asker, ran)
