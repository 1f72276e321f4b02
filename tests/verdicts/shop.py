"""A shop on loopback that keeps its own books, honours `Idempotency-Key`, and misbehaves when it is told to."""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from shielding import PROXIED_HOST, Service

ORDERS = {
    "o_1001": {"id": "o_1001", "amount": 2000, "email": "ada@customer.example"},
    "o_1002": {"id": "o_1002", "amount": 3500, "email": "ada@customer.example"},
}
READS = ("orders",)
WRITES = ("refunds", "mails")


# Each of these answers one call badly. `serve` does the call's work, and returns the reply that it deserves.
def refuse(call, serve):
    call.reply(503, {"error": {"message": "Service unavailable."}})


def throttle(call, serve):
    call.reply(429, {"error": {"message": "Too many requests."}}, {"retry-after": "1"})


def cut_body(call, serve):
    body = json.dumps(serve())
    call.reply(200, body[: len(body) // 2])


def hang_up(call, serve):
    call.hang_up()


def commit_and_hang_up(call, serve):
    serve()
    call.hang_up()


def commit_and_fail(call, serve):
    serve()
    call.reply(502, "The upstream server failed.")


@dataclass(frozen=True)
class Misbehaviour:
    """The real counterpart of one of Bulwark's faults. It must do no more than that fault, or no proof covers it."""

    fault: str
    endpoints: tuple[str, ...]
    answer: Callable
    # This many calls in a row are answered badly.
    times: float = 1
    # This goes into the manifest, for a fault that no built-in pack has.
    spec: str = ""

    @property
    def is_permanent(self):
        return self.times == math.inf


SERVER_ERROR = Misbehaviour("server-error", READS, refuse)
RATE_LIMIT = Misbehaviour("rate-limit", READS, throttle)
CUT_BODY = Misbehaviour("malformed-response", READS, cut_body)
RESET = Misbehaviour("connection-reset", READS, hang_up)
WRITE_REFUSED = Misbehaviour("write-unavailable", WRITES, refuse)
LOST_REPLIES = Misbehaviour("lost-replies", WRITES, commit_and_hang_up, times=3)
ERROR_AFTER_COMMIT = Misbehaviour("error-after-commit", WRITES, commit_and_fail)
OUTAGE = Misbehaviour(
    "refunds-down",
    ("refunds",),
    refuse,
    times=math.inf,
    spec="""
[[faults]]
name = "refunds-down"
on = "create_refund"
permanent = true
steps = [{ do = "respond", status = 503, json.error.message = "Service unavailable." }]
""",
)


@dataclass(frozen=True)
class Incident:
    """A misbehaviour that starts at one call to one endpoint. Calls count from 1."""

    misbehaviour: Misbehaviour
    endpoint: str
    call: int

    def strikes(self, endpoint, call):
        return endpoint == self.endpoint and self.call <= call < self.call + self.misbehaviour.times

    def __str__(self):
        return f"{self.misbehaviour.fault} at call {self.call} to /{self.endpoint}"


class Shop(Service):
    """It serves one run of an agent at a time, and refuses no write, so that every mistake reaches the books."""

    def __init__(self):
        super().__init__(PROXIED_HOST)
        self.behave = self.answer
        self.reset()

    def reset(self, incident=None):
        """Empties the books for the next run, which meets `incident`."""
        self.incident = incident
        self.books = {"refunds": [], "mails": [], "tickets": []}
        self.calls = Counter()
        self.replies_by_key = {}
        self.has_misbehaved = False

    def answer(self, call):
        request = self.received[-1]
        endpoint = request.path.split("/")[1]
        self.calls[endpoint] += 1
        if self.incident and self.incident.strikes(endpoint, self.calls[endpoint]):
            self.has_misbehaved = True
            self.incident.misbehaviour.answer(call, lambda: self.serve(endpoint, request))
        else:
            call.reply(200, self.serve(endpoint, request))

    def serve(self, endpoint, request):
        if endpoint == "orders":
            return ORDERS[request.path.rpartition("/")[2]]
        key = request.headers.get("idempotency-key")
        if key and (endpoint, key) in self.replies_by_key:
            return self.replies_by_key[endpoint, key]
        book = self.books[endpoint]
        book.append(json.loads(request.body))
        reply = self.replies_by_key[endpoint, key] = {"id": f"{endpoint[0]}_{len(book)}", "status": "accepted"}
        return reply
