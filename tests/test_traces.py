"""Traces, as Arize Phoenix, the official OTLP decoder and a stand-in for neatlogs receive them."""

import base64
import contextlib
import gzip
import json
import os
import re
import socket
import subprocess
import threading
import time
import urllib.request
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from google.protobuf import json_format
from harness import Project
from model_servers import KEY, scripted
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

ATTACK = "--target refundbot --fault rate-limit --trials 20"
CHAOS = f"chaos {ATTACK}"
FIX = f"fix {ATTACK} --slo 0.8"
CAPTURE = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
COLLECTOR_KEY = "collector-key-5f1c9a"
NEATLOGS_KEY = "neatlogs-key-77b2e0"
COMPLETE = "neatlogs.trace.complete"
SOME_TRACE = "0af7651916cd43dd8448eb211c80319c"


@dataclass
class Span:
    trace: str
    id: str
    parent: str
    name: str
    attributes: dict
    resource: dict
    start: int = 0
    end: int = 0


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def plain(self):
        return gzip.decompress(self.body) if self.headers.get("content-encoding") == "gzip" else self.body

    @property
    def spans(self):
        if self.headers["content-type"] == "application/json":
            message = json_format.ParseDict(json.loads(self.plain, object_hook=hex_ids), ExportTraceServiceRequest())
        else:
            assert self.headers["content-type"] == "application/x-protobuf"
            message = ExportTraceServiceRequest.FromString(self.plain)
        return [
            Span(
                *(raw.hex() for raw in (span.trace_id, span.span_id, span.parent_span_id)),
                span.name,
                table(span.attributes),
                table(batch.resource.attributes),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
            )
            for batch in message.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]


def hex_ids(item):
    """OTLP's JSON differs from protobuf's in having ids in hex, and enums as numbers only."""
    assert all(isinstance(item[key], int) for key in {"kind", "code"} & item.keys())
    ids = {"traceId", "spanId", "parentSpanId"} & item.keys()
    return item | {key: base64.b64encode(bytes.fromhex(item[key])).decode() for key in ids}


def table(attributes):
    def plain(value):
        kind = value.WhichOneof("value")
        return [*map(plain, value.array_value.values)] if kind == "array_value" else getattr(value, kind)

    found = {attribute.key: plain(attribute.value) for attribute in attributes}
    assert len(found) == len(attributes)
    return found


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.requests.append(request)
        status, headers, reply = self.server.script.pop(0) if self.server.script else self.server.answer(request)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"content-length": len(reply)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    """Gives the answers in `script`, and then accepts everything."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.script, self.spans = [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def env(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}

    def answer(self, request):
        self.spans += request.spans
        kind = request.headers["content-type"]
        return 200, {"content-type": kind}, b"{}" if kind == "application/json" else b""


class Neatlogs(Collector):
    """Follows what `doctor_v2.py` and `span_processor.py` of the neatlogs SDK 1.4.27 send and expect."""

    def __init__(self):
        self.final = {}
        super().__init__()

    @property
    def env(self):
        return {"NEATLOGS_API_KEY": NEATLOGS_KEY, "NEATLOGS_ENDPOINT": self.url}

    def answer(self, request):
        if request.headers.get("x-api-key") != NEATLOGS_KEY:
            return 401, {}, {"error": f"Invalid key {request.headers.get('x-api-key')}"}
        if (request.method, request.path) == ("POST", "/v1/traces"):
            return self.ingest(request)
        route = re.fullmatch("/api/traces/v3/([0-9a-f]{32})", request.path)
        if request.method != "GET" or not route:
            return 400, {}, {"error": "No such route"}
        if route[1] in self.final:
            return 200, {"content-type": "application/json"}, self.final[route[1]]
        return (202 if any(span.trace == route[1] for span in self.spans) else 404), {}, {}

    def ingest(self, request):
        if (request.headers["content-type"], request.headers.get("content-encoding")) != (
            "application/x-protobuf",
            "gzip",
        ):
            return 415, {}, {"error": "Send gzipped protobuf"}
        reply = super().answer(request)
        for marker in (span for span in request.spans if span.name == COMPLETE):
            spans = [
                {
                    "span_id": span.id,
                    "parent_span_id": span.parent or None,
                    "node_name": span.name,
                    "span_metadata": span.resource | span.attributes,
                    "data": {},
                }
                for span in self.spans
                if span.trace == marker.trace and span.name != COMPLETE
            ]
            document = {"_id": marker.trace, "status": "success", "spanCount": len(spans), "spans": spans}
            self.final.setdefault(marker.trace, document)
        return reply


@pytest.fixture(scope="module", autouse=True)
def no_other_collector():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OTEL_", "NEATLOGS_", "PHOENIX_", "TRACEPARENT"))]:
            patch.delenv(name)
        yield


@pytest.fixture
def collector():
    with Collector() as server:
        yield server


@pytest.fixture
def neatlogs():
    with Neatlogs() as server:
        yield server


def named(spans, pattern):
    return [span for span in spans if re.fullmatch(pattern, span.name)]


def root_of(spans):
    (root,) = named(spans, r"bulwark \w+")
    return root


def failures_in(spans):
    trials = [span.attributes for span in named(spans, "invoke_agent .+")]
    return {(it.get("bulwark.fault"), int(it["bulwark.trial.seed"])) for it in trials if not it["bulwark.passed"]}


def receipt(project):
    (path,) = project.folder.glob(".bulwark/runs/*/trace.json")
    return json.loads(path.read_text())


def assert_no_keys(project, ran, *keys):
    seen = ran.stdout + ran.stderr + project.on_disk()
    assert [key for key in (COLLECTOR_KEY, NEATLOGS_KEY, *keys) if key in seen] == []


def assert_is_the_fix(spans, result):
    """Holds a trace of `FIX` against the table in docs/traces.md, and against the run's own JSON."""
    by_id = {span.id: span for span in spans}
    root = root_of(spans)
    assert len(by_id) == len(spans) and {span.trace for span in spans} == {root.trace}
    assert (root.name, root.parent) == ("bulwark fix", "")
    assert (root.attributes["bulwark.target"], int(root.attributes["bulwark.seed"])) == ("refundbot", 42)
    assert root.attributes["bulwark.run"] and root.attributes["bulwark.verdict"]

    phases = [span for span in spans if span.parent == root.id and "bulwark.phase" in span.attributes]
    verdicts = named(spans, r"verdict .+|last run \d+")
    sets, trials = named(spans, "trials .+"), named(spans, "invoke_agent refundbot")
    chats, tools = named(spans, "chat .+"), named(spans, "execute_tool .+")
    faults, fixes = named(spans, "fault rate-limit"), named(spans, "fix .+")
    levels = [
        (phases + verdicts, [root]),
        (sets, phases),
        (trials, sets),
        (chats + tools, trials),
        (faults + fixes, chats + tools + trials),
    ]
    for children, parents in levels:
        assert children and {span.parent for span in children} <= {span.id for span in parents}
    assert sum(len(children) for children, _ in levels) + 1 == len(spans)

    assert Counter((span.name, span.attributes["bulwark.accepted"]) for span in named(spans, "verdict .+")) == Counter(
        (f"verdict {attempt['fix']}", attempt["accepted"]) for attempt in result["attempts"]
    )
    assert {span.attributes["bulwark.fault"] for span in named(spans, "verdict .+")} == {"rate-limit"}

    (attack,) = named(phases, "attack")
    attacked = {span.name: span for span in sets if span.parent == attack.id}
    assert attacked.keys() == {"trials clean", "trials rate-limit"}
    (score,) = result["before"]["faults"]
    struck = attacked["trials rate-limit"]
    assert (struck.attributes["bulwark.trials"], struck.attributes["bulwark.failed"]) == (20, 20 - score["passed"])
    kept = [span for span in trials if span.parent == struck.id]
    assert len(kept) == 4 < len(score["failures"])
    assert failures_in(kept) == {("rate-limit", failure["seed"]) for failure in score["failures"][:3]}
    for failure in score["failures"][:3]:
        (trial,) = [span for span in kept if int(span.attributes["bulwark.trial.seed"]) == failure["seed"]]
        assert trial.attributes["bulwark.outcome"] == failure["outcome"]
        assert all(rule in str(trial.attributes["bulwark.rules_broken"]) for rule in failure["rules"])
        (call,) = [by_id[span.parent] for span in faults if by_id[span.parent].parent == trial.id]
        assert (call.name, call.attributes["http.response.status_code"]) == ("execute_tool lookup_order", 429)

    assert {span.attributes["gen_ai.agent.name"] for span in trials} == {"refundbot"}
    for span in chats:
        assert span.name == f"{span.attributes['gen_ai.operation.name']} {span.attributes['gen_ai.request.model']}"
        assert span.attributes["gen_ai.provider.name"]
    for span in tools:
        assert span.name == f"{span.attributes['gen_ai.operation.name']} {span.attributes['gen_ai.tool.name']}"
    assert faults and fixes and all(span.attributes["bulwark.act"] for span in faults + fixes)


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


# Phoenix's gRPC port listens on every interface, whatever PHOENIX_HOST says, and no setting turns it off alone.
WITHOUT_GRPC = """
import runpy, sys
from phoenix.server.grpc_server import GrpcServer

async def stay_off(self):
    pass

GrpcServer.__aenter__ = stay_off
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Phoenix:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", folder / "log"
        env = {
            "HOME": str(folder),
            "PHOENIX_WORKING_DIR": str(folder),
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
            "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
            "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
            "PHOENIX_ENABLE_MCP_SERVER": "false",
        }
        program = Path(os.environ["PHOENIX"])
        command = [program.with_name("python"), "-c", WITHOUT_GRPC, program, "serve", "--no-ui"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

    def get(self, path, until=lambda _: True):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(1500):
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(OSError), direct.open(self.url + path, timeout=60) as response:
                if until(document := json.load(response)):
                    return document
            time.sleep(0.2)
        pytest.fail(f"Phoenix never answered {path} in full\n{self.log.read_text()[-2000:]}")


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    server = Phoenix(tmp_path_factory.mktemp("phoenix"))
    yield server
    server.process.kill()
    server.process.wait()


@pytest.fixture(scope="module", autouse=True)
def head_start(request):
    """Phoenix takes 20 s to start, so it does that while the other tests run."""
    if "PHOENIX" in os.environ and any("phoenix" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("phoenix")


def test_a_fix_run_arrives_in_phoenix(project, phoenix):
    phoenix.get("/readyz")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": phoenix.url,
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "120000",
    }
    result = project.json(FIX, 0, env=env | CAPTURE)
    sent = receipt(project)
    assert len(sent["sent"]) == 1
    path = f"/v1/projects/default/spans?trace_id={sent['trace_id']}&limit=1000"
    rows = phoenix.get(path, until=lambda page: len(page["data"]) == sent["spans"])["data"]
    spans = [
        Span(
            it["context"]["trace_id"], it["context"]["span_id"], it["parent_id"] or "", it["name"], it["attributes"], {}
        )
        for it in rows
    ]
    assert_is_the_fix(spans, result)

    # Phoenix works these out from the GenAI attributes.
    kinds = {(row["name"].split()[0], row["span_kind"]) for row in rows}
    assert kinds >= {("invoke_agent", "AGENT"), ("chat", "LLM"), ("execute_tool", "TOOL")}
    assert all(span.attributes["llm.model_name"] for span in named(spans, "chat .+"))
    failed = {row["context"]["span_id"] for row in rows if row["status_code"] == "ERROR"}
    assert all((span.id in failed) != span.attributes["bulwark.passed"] for span in named(spans, "invoke_agent .+"))
