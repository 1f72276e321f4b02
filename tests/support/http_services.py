"""What the tests of real protocols share: services that keep the bytes that they were sent, and agents to call them."""

import hashlib
import hmac
import json
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from dataclasses import dataclass

from fixtures.protocol_agents.aws import SECRET_KEY
from support.project import FIXTURES
from support.shield import DONE, PATIENCE_S, PROXIED_HOST, Call, Service, environment, fix, write_target

AGENTS = FIXTURES / "protocol_agents"
KEY = "idempotency-key"
JSON = ("content-type", "application/json")
# None of these has cause to step in on healthy traffic.
FIXES = [
    fix("loop-breaker", max_repeats=50),
    fix("cap-text", max_bytes=100_000),
    fix("phrase-filter", "read"),
    fix("idempotency", "write"),
    fix("retry-after"),
    fix("backoff"),
    fix("timeout-retry", timeout_ms=60_000),
]


@dataclass
class Seen:
    """A request as it arrived. Header names are in lower case, and each character of a value stands for one byte."""

    method: str
    path: str
    lines: list[tuple[str, str]]
    body: bytes

    @property
    def headers(self):
        return dict(self.lines)


class ExactCall(Call):
    def do_GET(self):
        lines = [(name.lower(), value) for name, value in self.headers.items()]
        self.seen = Seen(self.command, self.path, lines, b"".join(self.pieces()))
        self.server.received.append(self.seen)
        self.server.behave(self)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def pieces(self):
        if self.headers["transfer-encoding"] != "chunked":
            yield self.rfile.read(int(self.headers.get("content-length", "0")))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:size]
        self.rfile.readline()

    def reply_exactly(self, status, lines, body=b""):
        """`lines` may repeat a name. It has a date, so that no proxy has cause to add one."""
        self.send_response_only(status)
        for name, value in [("date", "Thu, 01 Jan 2026 00:00:00 GMT"), ("content-length", len(body)), *lines]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def land(self):
        """Carries the request out unless its key is known, and returns the reply that it deserves."""
        key, service = self.headers[KEY], self.server
        with service.lock:
            if key is None or key not in service.replies:
                service.landed.append(self.seen)
                service.replies[key] = {"id": len(service.landed)}
            return service.replies[key]


# Each of these is, or makes, one step of a `Ledger`'s script.
def succeeds(call):
    call.reply(200, call.land())


def loses_the_reply(call):
    call.land()
    call.hang_up()


def answers(status, document=DONE, headers=None):
    return lambda call: call.reply(status, document, headers)


def lands_and_answers(status, headers=None):
    return lambda call: call.reply(status, call.land(), headers)


def lands_and_stalls(call):
    reply = call.land()
    call.server.released.wait(PATIENCE_S)
    call.reply(200, reply)


class Ledger(Service):
    """A service that honours idempotency keys. `received` is what arrived, and `landed` is what took effect."""

    def __init__(self, tls=None):
        super().__init__(PROXIED_HOST, tls)
        self.RequestHandlerClass = ExactCall
        self.landed, self.replies, self.lock = [], {}, threading.Lock()
        self.script()

    def script(self, *steps):
        """Answers one request with each step, and succeeds from then on."""
        remaining = iter(steps)
        self.behave = lambda call: next(remaining, succeeds)(call)

    @property
    def keys(self):
        return [request.headers.get(KEY) for request in self.received]


def declare(project, url, routes, fixes=(), **overrides):
    """Writes a target with an endpoint for each of `routes`, by name. Only a GET or a HEAD reads."""

    def endpoint(route):
        effect = "read" if route.startswith(("GET ", "HEAD ")) else "write"
        return {"service": "shop", "route": route, "effect": effect, "reply": {}}

    endpoints = {name: endpoint(route) for name, route in routes.items()}
    write_target(project, url, fixes, endpoints=endpoints, **overrides)


def is_signed(request):
    """Checks a request's Signature Version 4 as AWS does. It may have no query."""
    fields = r"AWS4-HMAC-SHA256 Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    headers = request.headers
    scope, names, signature = re.fullmatch(fields, headers["authorization"]).groups()
    signed = "".join(f"{name}:{headers.get(name)}\n" for name in names.split(";"))
    payload = headers.get("x-amz-content-sha256") or hashlib.sha256(request.body).hexdigest()
    canonical = "\n".join([request.method, request.path, "", signed, names, payload])
    text = "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, hashlib.sha256(canonical.encode()).hexdigest()])
    digest = f"AWS4{SECRET_KEY}".encode()
    for part in [*scope.split("/"), text]:
        digest = hmac.digest(digest, part.encode(), "sha256")
    return digest.hex() == signature


def agent(project, name, *arguments):
    """Copies an agent of `protocol_agents` into the project, and returns its command."""
    shutil.copy(AGENTS / f"{name}.py", project.folder)
    return [sys.executable, "-B", f"{name}.py", *arguments]


def run(project, *command, env=None):
    """Runs a command to its end, with a task on its stdin."""
    return subprocess.run(
        command,
        cwd=project.folder,
        env=environment(**env or {}),
        input="Do the job.",
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
    )


def record(project, command):
    """Records a command, which must then replay, and returns all that `record` said."""
    ran = run(project, "bulwark", "record", "--", *command)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def manifest(project):
    return tomllib.loads(project.read("bulwark.toml"))


def sender(project, calls):
    """The command of an agent that sends `calls`, as `protocol_agents/sender.py` describes."""
    project.write("calls.json", json.dumps(list(calls)))
    return agent(project, "sender")
