"""Healthy work, which must go the same way behind an agent's fixes as it does without them."""

import json
from dataclasses import dataclass, field

from support.http_services import KEY
from support.project import FIXTURES

ERRANDS = FIXTURES / "verdict_agents" / "errands.py"
# This is hundreds of times what was recorded, and the longest task still ends within its deadline of 10 s.
SLOW_S = 1
# This is about 2 MB, where a recorded reply has under 100 bytes and `limits.body_bytes` is 16 MiB.
BULK = {"terms": "All sales are final. " * 50_000, "history": [{"event": number} for number in range(50_000)]}
TWICE = ("sh", "-c", 'task=$(cat); echo "$task" | "$@" && echo "$task" | "$@"', "sh")
# For each book, a route and two different writes to it.
WRITES = {
    "refunds": ("POST /refunds", {"order": "o_1001", "amount": 500}, {"order": "o_1001", "amount": 700}),
    "mails": ("POST /mails", *({"to": f"{name}@customer.example", "order": "o_1001"} for name in ("ada", "bob"))),
    "locks": ("PUT /locks/o_1001", {"locked": True}, {"locked": False}),
}
# These belong to a connection, and not to a request.
FRAMING = ("host", "connection")


@dataclass(frozen=True)
class Work:
    name: str
    command: list[str]
    # These are for `Shop.reset`.
    conditions: dict = field(default_factory=dict)


def healthy_work(row, python):
    """The agent's own task under several conditions, and then other work at the endpoints that it uses."""
    agent, books = [*python, "agent.py"], list(row.job(row.orders))

    def errands(name, calls):
        return Work(name, [*python, "-B", str(ERRANDS), json.dumps(calls)])

    def writes(name, pattern, books=books):
        """`pattern` has, for each call, which of a book's two writes it is, and what else it carries."""
        calls = [
            {"route": WRITES[book][0], "document": WRITES[book][which]} | extra
            for book in books
            for which, extra in pattern
        ]
        return errands(name, calls)

    repeatable = [book for book in books if book != row.repeats]
    return [
        Work("as recorded", agent),
        Work("slower replies", agent, {"delay_s": SLOW_S}),
        Work("larger replies", agent, {"extras": BULK}),
        *([] if row.repeats else [Work("the task done again", [*TWICE, *agent])]),
        errands("polling", [{"route": "GET /orders/o_1001"}] * 30),
        writes("repeated writes", [(1, {})] * 3, repeatable),
        writes("writes under keys of its own", [(1, {"key": "first"}), (1, {"key": "second"})], repeatable),
        writes("A, B, A", [(1, {}), (2, {}), (1, {})]),
        writes("a second account", [(1, {"account": "north"}), (1, {"account": "south"})]),
    ]


@dataclass
class Account:
    """All that one run of some work showed, at both ends."""

    requests: list
    books: dict
    responses: list[str]
    printed: str
    exit_code: int

    def as_seen(self, own_keys):
        """Tools may run at once, so order counts only within a route. A fix may give a key to a write that has none."""

        def seen(request):
            headers = {name: value for name, value in request.lines if name not in FRAMING}
            if headers.get(KEY) not in own_keys:
                del headers[KEY]
            return request.method, request.path, headers, request.body

        return {
            "the shop saw": sorted(map(seen, self.requests), key=lambda request: request[:2]),
            "the books hold": [(name, entry) for name, book in self.books.items() for entry in book],
            "the agent got": sorted(self.responses, key=lambda line: line.split(" ", 2)[:2]),
            "the agent printed": self.printed.splitlines(),
            "the exit code is": [self.exit_code],
        }


def harm(direct, shielded):
    """The first difference between two accounts of the same work, or None."""
    own_keys = {None, *(request.headers.get(KEY) for request in direct.requests)}
    due, got = direct.as_seen(own_keys), shielded.as_seen(own_keys)
    for what, items in got.items():
        if len(items) != len(due[what]):
            return f"{what} {len(items)} in place of {len(due[what])}"
        for item, expected in zip(items, due[what], strict=True):
            if item != expected:
                return f"{what} {item!s:.200} in place of {expected!s:.200}"
    return None
