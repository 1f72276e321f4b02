from collections.abc import Callable

import pytest
from bulwark import backend
from bulwark.backend import Backend, Chunk, Event, Headers, Reply, Request, Route, Scenario


class Shop(Backend):
    def setup(self, seed: int, task: str | None) -> Scenario:
        self.stock = backend.pick("stock", [5, 0])
        return Scenario(fixtures={"stock": self.stock})

    def serve(self, request: Request, route: Route, now_ms: int) -> Reply:
        backend.note(f"asked for {route.params['id']}")
        return Reply(503) if backend.chance("down", 0.1) else Reply(json={"stock": self.stock})


def test_a_backend_runs_natively_with_uneventful_or_scripted_choices() -> None:
    shop, call = Shop(), (Request("shop", "get", "/items/7"), Route("item", params={"id": "7"}), 0)
    assert shop.setup(1, None).fixtures == {"stock": 5}
    with backend.scripted({"stock": 1, "down": [True]}) as script:
        shop.setup(1, None)
        assert [shop.serve(*call).status for _ in range(2)] == [503, 200]
    assert script.notes == ["asked for 7"] * 2
    assert shop.serve(*call).json() == {"stock": 0}


def test_an_unscripted_choice_is_the_first_that_can_happen() -> None:
    assert backend.choose("x", [0, 0, 2, 1]) == 2
    assert backend.chance("x", 1)


def test_events_are_framed_and_timed() -> None:
    reply = Reply(events=[Event({"a": 1}, name="delta"), "two\nlines", ""], gap_ms=25, delay_ms=300)
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert reply.chunks == [
        Chunk('event: delta\ndata: {"a":1}\n\n', 25),
        Chunk("data: two\ndata: lines\n\n", 25),
        Chunk("data: \n\n", 25),
    ]


def test_a_repeat_is_a_copy() -> None:
    first = Reply(201, json=None, delay_ms=5)
    again = first.repeated()
    assert (again.status, again.body, again.delay_ms, again.repeat, first.repeat) == (201, b"null", 5, True, False)


def test_a_request_is_read_in_each_form() -> None:
    request = Request("s", "post", "/p?q=a+b&empty=", body="name=caf%C3%A9")
    assert (request.method, request.query) == ("POST", {"q": "a b", "empty": ""})
    assert (request.form(), request.json()) == ({"name": "café"}, None)


def test_headers_keep_repeats_and_ignore_case() -> None:
    headers = Headers([("Vary", "a"), ("ETag", "1"), ("vary", "b")])
    assert (headers["VARY"], len(headers), len(Headers(headers).pairs())) == ("a", 2, 3)
    headers["Vary"] = "c"
    assert headers.pairs() == [("etag", "1"), ("vary", "c")]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Reply(99), "status must be a whole number from 200 to 999"),
        (lambda: Reply(delay_ms=-1), "delay_ms must be"),
        (lambda: Chunk("x", 2**32), "delay_ms must be"),
        (lambda: Reply(json=1, body="x"), "only one of"),
        (lambda: Reply(json=float("nan")), "not JSON compliant"),
        (lambda: Reply(headers={"retry-after": 1}), "retry-after must be a str"),  # type: ignore[arg-type]
        (lambda: backend.choose("size", [0, 0]), "'size' needs weights"),
        (lambda: backend.pick("size", []), "'size' needs weights"),
        (lambda: backend.chance("down", 1.5), "'down' must be from 0 to 1"),
    ],
)
def test_what_would_trap_in_the_host_is_refused_where_it_is_made(mistake: Callable[[], object], message: str) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
