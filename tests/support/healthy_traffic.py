"""Healthy traffic from a seed: what an agent asks, and what a service in good order answers."""

import gzip
import json
import random
import zlib
from dataclasses import dataclass, field

BODY_BYTES = 1 << 20
LONGEST_STRING = 64 << 10
# How often one write is made, or one read gets the same answer.
MOST_REPEATS = 5
MOST_PAGES = 30
# Far above any one wait, so that a busy machine does not pass it. A whole stream lasts longer.
TIMEOUT_S = 2.0
TASK = '{ "order" : "first","limit":1e400, "note": "Caf\\u00e9. Be quick!" }'
KEY = "idempotency-key"

ENDPOINTS = {
    "order": ("GET /orders/{id}", "read"),
    "probe": ("HEAD /orders/{id}", "read"),
    "job": ("GET /jobs/{id}", "read"),
    "feed": ("GET /feed/{id}", "read"),
    "scroll": ("POST /scroll", "read"),
    "file": ("GET /files/{id}", "read"),
    "chat": ("POST /chat", "model"),
    "pay": ("POST /pay", "write"),
    "refund": ("POST /refunds", "write"),
    "note": ("POST /notes/{id}", "write"),
    "set": ("PUT /doors/{id}", "write"),
    "remove": ("DELETE /doors/{id}", "write"),
    "alert": ("POST /alerts", "write"),
    "download": ("GET /bulk/{id}", "read"),
    "upload": ("PUT /bulk/{id}", "write"),
}
# The only ones with bodies past `limits.body_bytes`.
BULK = {"download", "upload"}

HUGE = "123456789012345678901234567890"
# Valid JSON that does not survive being parsed and printed again, or that some parsers refuse.
ODD_VALUES = [
    HUGE,
    "1e400",
    "0.10000000000000000001",
    "-0",
    "1.50",
    "1E+2",
    r'"caf\u00e9 \/ \ud83e\uded6 🫖"',
    r'"half a pair: \ud83d"',
    r'"\"},\\"',
    '{"twice":1,"twice":2}',
    r'{"z":1, "\u0061":2}',
    "[ ]",
    "[" * 200 + "1" + "]" * 200,
]
PACKERS = {"gzip": lambda plain: gzip.compress(plain, mtime=0), "deflate": zlib.compress}
CLIENT_HEADERS = [("user-agent", "agent/1.0"), ("accept", "*/*"), ("accept-encoding", "gzip, deflate")]
JSON = "application/json"


def encoded(body):
    if isinstance(body, dict):
        body = json.dumps(body)
    return body.encode() if isinstance(body, str) else body


@dataclass
class Exchange:
    """One request, and its answer."""

    method: str
    target: str
    headers: list
    body: bytes | None
    status: int
    answer_headers: list
    # Several are sent as chunks, `gap_s` apart.
    parts: list
    delay_s: float
    gap_s: float


def ask(route, answer, *, body=None, headers=(), status=200, kind=JSON, says=(), delay_s=0, gap_s=0):
    """`answer` is a body, or a list of a stream's parts. `says` adds to the answer's headers."""
    method, target = route.split(" ")
    body, headers = encoded(body), [*CLIENT_HEADERS, *headers]
    if body and "content-type" not in dict(headers):
        headers.append(("content-type", JSON))
    if body is not None:
        headers.append(("content-length", str(len(body))))
    parts = list(map(encoded, answer if isinstance(answer, list) else [answer]))
    says = [("date", "Thu, 01 Jan 2026 00:00:00 GMT"), *says]
    if status not in (204, 304):
        framing = ("transfer-encoding", "chunked") if len(parts) > 1 else ("content-length", str(len(parts[0])))
        says += [("content-type", kind), framing]
    return Exchange(method, target, headers, body, status, says, [] if method == "HEAD" else parts, delay_s, gap_s)


def odd_json(dice):
    """A JSON list of odd values, oddly spaced."""
    return "[" + dice.choice([",", " , ", ",\r\n  "]).join(dice.sample(ODD_VALUES, dice.randint(1, 5))) + "\t]"


def receipt(name, number=0):
    return {"id": f"{name}-{number}"}


def rows(name, size):
    """A JSON body of about this many bytes."""
    row = json.dumps(receipt(name))
    return f'{{"id":"{name}","text":"{"x" * LONGEST_STRING}","rows":[{",".join([row] * (size // (len(row) + 1)))}]}}'


# A scene is given a name of its own, so that no two make the same request. It yields exchanges, or lists of those
# that are made at once.


def repeated_writes(dice, name):
    """The same write on purpose: with no key, with a new key each time, and under one key."""
    for keys in ["none", "new", "one"]:
        for number in range(dice.randint(2, MOST_REPEATS)):
            headers = {"none": [], "new": [(KEY, f"{name}-{number}")], "one": [(KEY, name)]}[keys]
            yield ask("POST /pay", receipt(name, number), body={"order": f"{name}-{keys}"}, headers=headers)


def concurrent_writes(dice, name):
    numbers = range(dice.randint(2, MOST_REPEATS))
    yield [ask("POST /pay", receipt(name, number), body={"order": name}, delay_s=0.2) for number in numbers]


def there_and_back(dice, name):
    route = f"{dice.choice(['PUT /doors', 'POST /notes'])}/{name}"
    for number, locked in enumerate([True, False, True]):
        yield ask(route, receipt(name, number), body={"locked": locked})
    for number in range(2):
        yield ask(f"PUT /doors/{name}-b", receipt(name, number), body={}, status=201)
        yield ask(f"DELETE /doors/{name}-b", "", status=204)


def two_accounts(_, name):
    """Writes that differ only in a header, or only past the digits that a float keeps."""
    for number in range(2):
        account = [("stripe-account", f"acct_{number}")]
        yield ask("POST /pay", receipt(name, number), body={"order": name}, headers=account)
        yield ask("POST /refunds", receipt(name, number), body=f'{{"order":"first","to":{HUGE}{number}}}')


def slow_calls_and_long_streams(dice, name):
    """All at once, since they take real time."""
    calls = []
    for number, (route, body) in enumerate([("GET /jobs", None), ("POST /notes", {}), ("POST /chat", {})]):
        count = dice.randint(12, 24)
        lines = [json.dumps(receipt(name, line)) for line in range(count)]
        events = [f"data: {line}{dice.choice(['', ' '])}\n\n" for line in lines] + ["data: [DONE]\n\n"]
        events.insert(dice.randrange(count), ": still here\n\n")
        gap_s = 1.25 * TIMEOUT_S / (count - 1)
        start = f"{route}?{name}" if route == "POST /chat" else f"{route}/{name}"
        calls += [
            ask(f"{start}-slow", receipt(name, number), body=body, delay_s=dice.uniform(0.1, 0.25) * TIMEOUT_S),
            ask(f"{start}-sse", events, body=body, kind="text/event-stream", gap_s=gap_s),
            ask(f"{start}-lines", [f"{line}\n" for line in lines], body=body, kind="application/x-ndjson", gap_s=gap_s),
        ]
    yield calls + slow_downloads(dice, name)


def slow_downloads(dice, name):
    """Each takes longer than the timeout, and brings over a KiB of news with every part."""
    count = 12
    plain = json.dumps(receipt(name) | {"blob": dice.randbytes(count * 1500).hex()}).encode()
    token, done = b'data: {"choices": [{"delta": {"content": "="}}]}\n\n', b"data: [DONE]\n\n"

    def slowly(route, whole, **rest):
        size = -(-len(whole) // count)
        parts = [whole[at : at + size] for at in range(0, len(whole), size)]
        return ask(route, parts, gap_s=1.25 * TIMEOUT_S / (count - 1), **rest)

    stream = {"body": {}, "kind": "text/event-stream"}
    return [
        slowly(f"GET /orders/{name}-plain", plain),
        slowly(f"GET /orders/{name}-packed", PACKERS["gzip"](plain), says=[("content-encoding", "gzip")]),
        slowly(f"POST /chat?{name}-one-token", token * 5 * count + done, **stream),
        slowly(f"POST /chat?{name}-one-event", b"data: " + plain + b"\n\n" + done, **stream),
    ]


def large_bodies(dice, name):
    body = rows(name, dice.randint(BODY_BYTES // 8, BODY_BYTES // 2))
    yield ask(f"GET /jobs/{name}", body)
    yield ask(f"GET /jobs/{name}-chunked", [body[:999], body[999:]])
    yield ask(f"POST /notes/{name}", receipt(name), body=body)


def bodies_past_the_limit(dice, name):
    body = rows(name, BODY_BYTES + dice.randint(0, BODY_BYTES)).encode()
    packed, coding = PACKERS["gzip"](body), [("content-encoding", "gzip")]
    yield ask(f"GET /bulk/{name}", body)
    yield ask(f"GET /bulk/{name}-chunked", [body[at : at + 100_000] for at in range(0, len(body), 100_000)])
    yield ask(f"GET /bulk/{name}-packed", packed, says=coding)
    yield ask(f"PUT /bulk/{name}", receipt(name), body=body)
    yield ask(f"PUT /bulk/{name}-packed", receipt(name), body=packed, headers=coding)


def polling(dice, name):
    """A status that changes, and a feed that is empty for a while and keeps its cursor."""
    for percent in range(dice.randint(2 * MOST_REPEATS, 4 * MOST_REPEATS)):
        yield ask(f"GET /jobs/{name}", {"id": name, "percent": percent})
    for items in [[]] * dice.randint(3, MOST_REPEATS) + [[1]]:
        yield ask(f"GET /feed/{name}?after={name}", {"items": items, "next": name, "more": True})


def paging(dice, name):
    """A scroll whose cursor never changes, and an ordinary listing that is read twice."""

    def page(number, cursor):
        return {"items": [receipt(name, number)], "next": cursor, "more": cursor is not None}

    last = dice.randint(2 * MOST_REPEATS, MOST_PAGES - 1)
    for number in range(last + 1):
        yield ask("POST /scroll", page(number, name if number < last else None), body={"scroll_id": name})
    for number in [0, 1, 2] * 2:
        cursor = f"{name}-{number + 1}" if number < 2 else None
        yield ask(f"GET /feed/{name}?after={name}-{number}", page(number, cursor))


def compressed_bodies(_, name):
    for coding, pack in PACKERS.items():
        label, plain = [("content-encoding", coding)], encoded({"id": name, "order": "first", "by": coding})
        yield ask(f"GET /orders/{name}-{coding}", pack(plain), says=label)
        yield ask("POST /refunds", pack(plain), body=pack(plain), headers=label, says=label)
        events = pack(b"data: 1\n\ndata: [DONE]\n\n")
        yield ask(f"GET /jobs/{name}-{coding}", [events[:15], events[15:]], kind="text/event-stream", says=label)


def forms(dice, name):
    content = dice.randbytes(300)
    for number in range(2):
        boundary = dice.randbytes(8).hex()
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="a.bin"\r\n\r\n'
        parts = head.encode() + content + f"\r\n--{boundary}--\r\n".encode()
        for kind, body in [
            (f"multipart/form-data; boundary={boundary}", parts),
            ("application/x-www-form-urlencoded", "z=1&a=%7e+b&z=2"),
        ]:
            yield ask(f"POST /notes/{name}", receipt(name, number), body=body, headers=[("content-type", kind)])


def odd_bodies(dice, name):
    for number in range(6):
        body = f' {{"odd" :{odd_json(dice)},\n"id": "{name}-{number}"}}\n'
        yield ask(f"GET /orders/{name}-{number}", body)
        yield ask("POST /pay", body, body=body)


def odd_heads(_, name):
    """What a signature covers, and a proxy is apt to tidy."""
    yield ask(f"GET /orders/{name}%2fa%7e:b?z=%7e&a=1+2&a&q=it's", receipt(name))
    repeated = [("x-tag", "b"), ("x-tag", "a,  c"), ("x-empty", "")]
    cookies = [("set-cookie", "b=1"), ("set-cookie", "a=2")]
    yield ask(f"GET /orders/{name}-repeated", receipt(name), headers=repeated, says=cookies)
    latin = [("x-name", "Zo\xeb")]
    yield ask(f"GET /orders/{name}-latin", receipt(name), headers=latin, says=latin)
    bare = ask(f"GET /orders/{name}-bare", receipt(name))
    bare.headers.clear()
    yield bare


def empty_bodies(_, name):
    yield ask(f"HEAD /orders/{name}", receipt(name))
    yield ask(f"GET /orders/{name}", "", headers=[("if-none-match", '"v1"')], status=304, says=[("etag", '"v1"')])
    yield ask(f"GET /jobs/{name}", "", headers=[("cache-control", "max-age=60")], status=204)
    yield ask(f"GET /files/{name}", "", kind="text/plain")
    for _ in range(2):
        yield ask(f"POST /notes/{name}", "", body="", status=204)
    yield ask(f"POST /notes/{name}-b", "", body={}, status=303, kind="text/html", says=[("location", "/orders/first")])


def ordinary_refusals(_, name):
    """A service in good order says no, and later yes."""
    yield ask(f"GET /orders/{name}", {"error": {"code": "not_found"}}, status=404)
    yield ask(f"POST /notes/{name}", {"error": {"code": "name_taken"}}, body={}, status=409)
    yield ask(f"DELETE /doors/{name}", {"error": {"code": "not_found"}}, status=404)
    yield ask(f"POST /notes/{name}", receipt(name), body={}, status=201)
    yield ask(f"GET /orders/{name}", receipt(name))


def other_formats(dice, name):
    yield ask(f"GET /files/{name}.csv", 'id,name\r\n1,"Zoë, Z."\r\n', kind="text/csv")
    yield ask(f"GET /files/{name}.bin", dice.randbytes(5_000), kind="application/octet-stream")


SCENES = [
    repeated_writes,
    concurrent_writes,
    there_and_back,
    two_accounts,
    slow_calls_and_long_streams,
    large_bodies,
    bodies_past_the_limit,
    polling,
    paging,
    compressed_bodies,
    forms,
    odd_bodies,
    odd_heads,
    empty_bodies,
    ordinary_refusals,
    other_formats,
]


def lookups(*_):
    """What the guards and the answer's claims rest on."""
    yield ask("GET /orders/first", f'{{"id":"first","buyer":"Zoë","total":{HUGE}}}')
    packed = PACKERS["gzip"](encoded({"id": "second", "buyer": "Ada"}))
    yield ask("GET /orders/second", packed, says=[("content-encoding", "gzip")])


def thousands_of_calls(dice, name):
    for number in range(3_000):
        route = dice.choice([f"GET /jobs/{name}", f"GET /orders/{number}", "POST /chat", "POST /pay"])
        body = {"order": f"{name}-{number}"} if route.startswith("POST") else None
        yield ask(route, receipt(name, number), body=body)


@dataclass
class Traffic:
    # Each is a scene's name, and the exchanges that are made at once. A step waits for the one before it.
    steps: list = field(default_factory=list)
    answer: str = ""


def generate(seed, scenes=SCENES):
    """The lookups, and then the scenes in any order."""
    dice = random.Random(seed)
    claims = f'"people" : [ {{"name":"Zo\\u00eb"}},{{"name": "Ada"}} ], "total":{HUGE}'
    traffic = Traffic(answer=f'{{{claims}, "odd":{odd_json(dice)}}}')
    for number, scene in enumerate([lookups, *dice.sample(scenes, len(scenes))]):
        for step in scene(dice, f"s{number}"):
            traffic.steps.append((scene.__name__, step if isinstance(step, list) else [step]))
    return traffic
