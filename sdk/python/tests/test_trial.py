import asyncio
import json
import pickle
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import bulwark
import pytest
from mock_bulwark import MockBulwark

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def lookup(key: str, limit: int = 3) -> Any:
    raise AssertionError("a trial must not run the function")


async def lookup_async(key: str, limit: int = 3) -> Any:
    raise AssertionError("a trial must not run the function")


@pytest.fixture(params=["sync", "async"])
def call(request: pytest.FixtureRequest, server: MockBulwark) -> Callable[[], Any]:
    if request.param == "sync":
        return lambda: bulwark.tool(name="look up/é")(lookup)("é")
    return lambda: asyncio.run(bulwark.tool(name="look up/é")(lookup_async)("é"))


def test_outside_bulwark_the_function_is_untouched(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("BULWARK_TOOLS", "")
    assert bulwark.tool(lookup) is lookup
    monkeypatch.delenv("BULWARK_TOOLS")
    assert bulwark.tool(effect="write")(lookup) is lookup


def test_request(server: MockBulwark, call: Callable[[], Any], monkeypatch: pytest.MonkeyPatch) -> None:
    with MockBulwark() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        server.answer('{"ok": true}')
        server.stay_open = True
        assert call() == {"ok": True}
    assert server.requests == [
        ("functions.invalid", "/look%20up%2F%C3%A9", "application/json", '{"key":"é","limit":3}')
    ]


def test_arguments_left_out(server: MockBulwark) -> None:
    class Shop:
        @bulwark.tool(skip=("ctx", "trace"))
        def find(self, ctx: str, db: object, loop: object, *rest: object, **more: object) -> None: ...

    loop: list[object] = []
    loop.append(loop)
    Shop().find("run-7", object(), loop, 1, object(), tags={"b", "c", "a"}, trace=9, handle=object())
    assert server.requests[0].path == "/find"
    assert server.requests[0].data == {"rest": [1], "more": {"tags": ["a", "b", "c"]}}


@pytest.mark.parametrize(
    "raw",
    [
        CHUNKED + b"2;x=y\r\n[1\r\n3\r\n,2]\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n[1,2]",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\ncontent-length: 5\r\n\r\n[1,2]",
    ],
)
def test_framings(server: MockBulwark, call: Callable[[], Any], raw: bytes) -> None:
    server.raw = raw
    assert call() == [1, 2]


def test_large_answer(server: MockBulwark, call: Callable[[], Any]) -> None:
    server.answer(json.dumps("x" * 3_000_000))
    assert len(call()) == 3_000_000


@pytest.mark.parametrize(
    "raw", [b"", b"nonsense\r\n", b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n12", CHUNKED + b"2\r\n12\r\n"]
)
def test_broken_connection(server: MockBulwark, call: Callable[[], Any], raw: bytes) -> None:
    server.raw = raw
    with pytest.raises(ConnectionError):
        call()


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, "<html>"),
        (200, "NaN"),
        (204, ""),
        (429, '{"error": "slow down"}'),
        (503, '{"raised": {"type": "builtins.ValueError", "message": "m"}}'),
        (500, '{"raised": 1}'),
        (500, '{"raised": {"type": "builtins.SystemExit", "message": "m"}}'),
        (500, '{"raised": {"type": "not_loaded.Error", "message": "m"}}'),
        (500, '{"raised": {"type": "json.decoder.JSONDecodeError", "message": "m"}}'),
    ],
)
def test_tool_error(server: MockBulwark, call: Callable[[], Any], status: int, body: str) -> None:
    server.answer(body, status)
    with pytest.raises(bulwark.ToolError) as caught:
        call()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.body) == (status, body)


def test_cancelling_closes_the_connection(server: MockBulwark) -> None:
    server.raw, server.stay_open = b"", True

    async def scenario() -> None:
        task = asyncio.create_task(bulwark.tool(lookup_async)("a"))
        assert await asyncio.to_thread(server.received.wait, 5)
        task.cancel()
        assert await asyncio.to_thread(server.client_left.wait, 5)
        assert task.cancelled()

    asyncio.run(scenario())


def test_misuse(server: MockBulwark, monkeypatch: pytest.MonkeyPatch) -> None:
    def pages() -> Iterator[int]:
        yield 1

    async def events() -> AsyncIterator[int]:
        yield 1

    for generator in (pages, events):
        with pytest.raises(TypeError, match=f"{generator.__name__} is a generator"):
            bulwark.tool(generator)
    with pytest.raises(ValueError, match="no parameter 'ctx'"):
        bulwark.tool(lookup, skip=("ctx",))
    with pytest.raises(ValueError, match="effect"):
        bulwark.tool(lookup, effect="delete")  # type: ignore[call-overload]
    monkeypatch.setenv("BULWARK_TOOLS", "yes")
    with pytest.raises(ValueError, match="HOST:PORT"):
        bulwark.tool(lookup)
