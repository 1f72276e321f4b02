"""What is recorded, and that a trial gives it back as it was."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import bulwark
import pytest
from mock_bulwark import MockBulwark


class View(Enum):
    SEA = "sea"


@dataclass(frozen=True)
class Stay:
    start: date
    view: View
    price: Decimal | None = None
    nights: int = field(default=1, init=False)


class Span(NamedTuple):
    start: datetime
    length: timedelta


class Row(TypedDict):
    id: UUID


class NoSuchRoom(Exception):
    def __init__(self, room: object) -> None:
        super().__init__(f"no room {room}")


STAY = Stay(date(2030, 5, 1), View.SEA, Decimal("9.50"))


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BULWARK_RECORDING", "1")
        return bulwark.tool(function, name="a b", effect="write")


def returning(value: object, annotation: object) -> Callable[[], Any]:
    def function() -> Any:
        return value

    function.__annotations__["return"] = annotation
    return function


def test_record(server: MockBulwark) -> None:
    async def drain(items: list[int]) -> int:
        await asyncio.sleep(0.02)
        return items.pop()

    assert asyncio.run(recorded(drain)([7])) == 7
    assert server.requests[0][:2] == ("recorder.invalid", "/")
    record = server.requests[0].data
    assert record.pop("latency_ms") >= 15
    assert record == {
        "url": "http://functions.invalid/a%20b",
        "request": '{"items":[7]}',
        "status": 200,
        "response": "7",
        "effect": "write",
    }
    with pytest.raises(IndexError):
        asyncio.run(recorded(drain)([]))
    assert server.requests[1].data["response"] == (
        '{"raised":{"type":"builtins.IndexError","message":"pop from empty list"}}'
    )


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (STAY, Stay),
        ([STAY, None], "list[Stay | None]"),
        ((1, STAY), tuple[int, Stay]),
        ((View.SEA, View.SEA), tuple[Literal[View.SEA], ...]),
        ({2: {date(2030, 1, 1)}}, dict[int, set[date]]),
        (Span(datetime(2030, 1, 1, 12), timedelta(hours=1)), Span),
        ({"id": UUID(int=1)}, Row),
        ({"b": 1, "a": "\ud800"}, Any),
        (5, float),
        ([1], "NotImported"),
        (None, None),
    ],
)
def test_values_come_back(server: MockBulwark, value: object, annotation: object) -> None:
    function = returning(value, annotation)
    assert recorded(function)() is value
    server.replay_last_record()
    assert repr(bulwark.tool(function)()) == repr(value)


@pytest.mark.parametrize(
    ("body", "annotation", "plain"),
    [
        ('{"view": "sea"}', Stay, {"view": "sea"}),
        ('"5"', int, "5"),
        ("[1]", tuple[int, int], [1]),
        ("null", Stay, None),
    ],
)
def test_a_misfit_stays_plain(server: MockBulwark, body: str, annotation: object, plain: object) -> None:
    server.answer(body)
    assert bulwark.tool(returning(None, annotation))() == plain


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad"),
        ValueError("bad", 2),
        TimeoutError(),
        KeyError("a"),
        KeyError(4),
        KeyError(UUID(int=1)),
        FileNotFoundError(2, "No such file", "a.txt"),
        ConnectionResetError(104, "Reset"),
        NoSuchRoom(12),
    ],
    ids=repr,
)
def test_exceptions_come_back(server: MockBulwark, error: Exception) -> None:
    def fail() -> None:
        raise error

    with pytest.raises(type(error)) as first:
        recorded(fail)()
    assert first.value is error
    server.replay_last_record()
    with pytest.raises(type(error)) as again:
        bulwark.tool(fail)()
    assert (str(again.value), repr(again.value)) == (str(error), repr(error))


def test_a_result_with_no_json_form(server: MockBulwark) -> None:
    with pytest.raises(TypeError, match="tool a b returned: object has no JSON form"):
        recorded(returning([object()], Any))()
    assert not server.requests


def test_a_refused_record_is_not_lost_silently(server: MockBulwark) -> None:
    server.answer("bad record", 400)
    with pytest.raises(bulwark.ToolError, match="did not record"):
        recorded(returning(1, int))()
