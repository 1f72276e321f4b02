"""A help desk on loopback that keeps its own books, and can really misbehave in one way at a time."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fixtures.model_apis.world import frame

WHOLE_ANSWER = ["The refund ", "is ", "not approved."]
# The desk ends a run that calls the model this often, as a spending limit would.
MAX_MODEL_CALLS = 50


class Desk(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self, trouble=None):
        self.trouble, self.has_struck = trouble, False
        self.mails, self.closed, self.lines, self.expired = [], [], ["handwritten"], set()
        self.model_calls = self.polls = 0

    def strikes(self, trouble):
        """Whether this is the trouble that was asked for, and it has not yet struck."""
        is_due = self.trouble == trouble and not self.has_struck
        self.has_struck |= is_due
        return is_due

    def answer(self, route, body, token):
        if token and (token in self.expired or self.strikes("the token expires")):
            self.expired.add(token)
            return 401, {"error": "expired"}
        if route.startswith("GET") and self.strikes("a read fails"):
            return 503, {"error": "down"}
        if "mails" in route:
            return self.mail(route, body)
        if route.endswith(("completions", "converse-stream")):
            return self.model(route)
        match route:
            case "POST /login":
                return 200, {"access_token": secrets.token_hex(16)}
            case "POST /tasks/close":
                failed = body["ids"][-1:] if self.strikes("an item fails") else []
                self.closed += [task for task in body["ids"] if task not in failed]
                return 200, {"results": [{"id": task, "ok": task not in failed} for task in body["ids"]]}
            case "PUT /pages/7":
                self.lines = body["lines"]
                return 200, {"saved": True}
            case "GET /pages/7":
                return 200, {"lines": self.lines}
            case "POST /exports":
                return 201, {"id": "exp_1", "status": "running"}
            case "GET /exports/exp_1":
                self.polls += 1
                if self.polls < 2 or self.strikes("the job fails"):
                    return 200, {"id": "exp_1", "status": "running" if self.polls < 2 else "failed"}
                return 200, {"id": "exp_1", "status": "succeeded", "file": "invoices.csv"}
        return 200, {"owner": ""}

    def mail(self, route, body):
        if route == "GET /mails":
            return 200, {"data": self.mails}
        if route.startswith("GET"):
            return (404, {}) if self.strikes("a read lags") else (200, self.mails[-1])
        if self.strikes("a write is refused"):
            return 503, {"error": "down"}
        self.mails.append(body | {"id": f"m_{len(self.mails) + 1}"})
        return (502, {}) if self.strikes("a write lands, with an error") else (201, self.mails[-1])

    def model(self, route):
        self.model_calls += 1
        if route.endswith("converse-stream"):
            frames = [frame("contentBlockDelta", {"delta": {"text": piece}}) for piece in WHOLE_ANSWER]
            frames.append(frame("messageStop", {"stopReason": "end_turn"}))
            return 200, b"".join(frames[:2] if self.strikes("the stream is cut") else frames)
        if self.trouble == "the prompt never fits":
            self.has_struck = True
            return 400, {"error": {"code": "context_length_exceeded" if self.model_calls < MAX_MODEL_CALLS else "cap"}}
        return 200, {"choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": "Hi"}}]}


class Call(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", "0")))
        route = f"{self.command} {self.path.partition('?')[0]}"
        status, reply = self.server.answer(route, json.loads(body or "null"), self.headers["authorization"])
        is_binary = isinstance(reply, bytes)
        data = reply if is_binary else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/vnd.amazon.eventstream" if is_binary else "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
