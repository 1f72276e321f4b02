"""What the tests of traces share: an OTLP collector, a stand-in for neatlogs, and checks of the spans."""

import base64
import contextlib
import gzip
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf import json_format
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
    """Holds a trace of `FIX` against the table in docs/guides/traces.md, and against the run's own JSON."""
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
