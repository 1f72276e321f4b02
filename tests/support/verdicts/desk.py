"""A help desk on loopback that keeps its own books, and can really misbehave in one way at a time."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fixtures.model_apis.world import frame

WHOLE_ANSWER = ["The refund ", "is ", "not approved."]
# The desk ends a run that calls the model this often, as a spending limit would.
MAX_MODEL_CALLS = 50
# Each kind of job has its own way to say that it is under way, has succeeded, and has failed.
JOBS = {
    "exports": [{"status": "running"}, {"status": "succeeded", "file": "invoices.csv"}, {"status": "failed"}],
    "runs": [
        {"status": "queued", "conclusion": None},
        {"status": "completed", "conclusion": "success"},
        {"status": "completed", "conclusion": "failure"},
    ],
    "operations": [{"done": False}, {"done": True, "response": {"size": 9}}, {"done": True, "error": {"code": 13}}],
}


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
        self.members, self.stock = None, 412

    def strikes(self, trouble):
        """Whether this is the trouble that was asked for, and it has not yet struck."""
        is_due = self.trouble == trouble and not self.has_struck
        self.has_struck |= is_due
        return is_due

    def answer(self, route, query, body, token):
        if token and "session" not in route and (token in self.expired or self.strikes("the token expires")):
            self.expired.add(token)
            return 401, {"error": "expired"}
        if route.startswith("GET") and self.strikes("a read fails"):
            return 503, {"error": "down"}
        if "mails" in route:
            return self.mail(route, body)
        if route.endswith(("completions", "converse-stream")):
            return self.model(route)
        if route.partition("/")[2].startswith(("exports", "runs", "operations")):
            return self.job(route)
        match route:
            case "POST /login" | "POST /session":
                return 200, {"access_token": secrets.token_hex(16)}
            case "POST /tasks/close":
                failed = body["ids"][-1:] if self.strikes("an item fails") else []
                self.closed += [task for task in body["ids"] if task not in failed]
                return 200, {"results": [{"id": task, "ok": task not in failed} for task in body["ids"]]}
            case "POST /records":
                failed = body["Records"][-1:] if self.strikes("an item fails") else []
                self.closed += [task for task in body["Records"] if task not in failed]
                results = [{"ErrorCode": "Busy"} if task in failed else {"Shard": "s1"} for task in body["Records"]]
                return 200, {"FailedRecordCount": len(failed), "Records": results}
            case "POST /chat.postMessage":
                if self.strikes("a write is refused"):
                    return 200, {"ok": False, "error": "not_in_channel"}
                self.mails.append(body)
                return 200, {"ok": True}
            case "GET /users" if not query:
                return 200, {"data": [{"id": "usr_1001"}], "next": "second"}
            case "GET /users":
                return (503, {}) if self.strikes("a later page fails") else (200, {"data": [{"id": "usr_1002"}]})
            case "GET /items/7":
                return 200, {"stock": self.stock}
            case "POST /items/7/stock":
                self.stock = body["stock"]
                return 200, body
            case "PUT /pages/7":
                self.lines, self.members = body.get("lines"), body.get("members")
                return 200, {"saved": True}
            case "GET /pages/7":
                return 200, {"lines": self.lines}
        return 200, {"owner": ""}

    def job(self, route):
        under_way, succeeded, failed = JOBS[route.split("/")[1]]
        self.polls += route.startswith("GET")
        state = under_way if self.polls < 2 else failed if self.strikes("the job fails") else succeeded
        return (200 if self.polls else 201), {"id": "job_1"} | state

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
        path, _, query = self.path.partition("?")
        token = self.headers["authorization"] or self.headers["cookie"]
        status, reply = self.server.answer(f"{self.command} {path}", query, json.loads(body or "null"), token)
        cookie = reply.pop("access_token") if path == "/session" and status == 200 else None
        is_binary = isinstance(reply, bytes)
        data = reply if is_binary else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/vnd.amazon.eventstream" if is_binary else "application/json")
        if cookie:
            self.send_header("set-cookie", f"sid={cookie}; Path=/")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
