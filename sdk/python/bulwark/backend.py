"""Backends: the stand-in for the services that an agent calls.

A backend is a plain object, so a unit test can make one, and call `setup`, `serve` and `ledger` itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bulwark._config import ConfigError
from bulwark._messages import (
    ABSENT,
    Headers,
    HeadersLike,
    Request,
    Route,
    as_bytes,
    content,
    dump_json,
    parse_json,
    status_code,
    whole_number,
)
from bulwark.trial import chance, choose, note, pick, scripted

__all__ = [
    "Backend",
    "Chunk",
    "ConfigError",
    "Event",
    "Headers",
    "Reply",
    "Request",
    "Route",
    "Scenario",
    "chance",
    "choose",
    "note",
    "pick",
    "scripted",
]

MAX_DELAY_MS = 2**32 - 1


@dataclass(frozen=True)
class Scenario:
    """How a trial starts. `task` is used only if the manifest lists none. Rules see `fixtures`."""

    task: str | None = None
    fixtures: Any = field(default_factory=dict)


@dataclass(init=False)
class Chunk:
    """A part of a streamed body, sent `delay_ms` after the head or the chunk before."""

    data: bytes
    delay_ms: int

    def __init__(self, data: bytes | str, delay_ms: int = 0) -> None:
        self.data = as_bytes(data)
        self.delay_ms = whole_number("delay_ms", delay_ms, 0, MAX_DELAY_MS)


@dataclass(frozen=True)
class Event:
    """A server-sent event. `data` is text, or else is written as JSON."""

    data: Any
    name: str | None = None

    def __bytes__(self) -> bytes:
        text = self.data if isinstance(self.data, str) else dump_json(self.data)
        lines = [f"event: {self.name}".encode()] if self.name else []
        lines += [b"data: " + line for line in (text.encode() + b"\n").splitlines()]
        return b"\n".join(lines) + b"\n\n"


@dataclass(init=False)
class Reply:
    """An answer, and how long it takes. Its body is one of `json`, `body`, `chunks` and `events`.

    Args:
        events: Server-sent events, `gap_ms` apart. Each is an `Event`, or just its data.
        delay_ms: The wait before the head. By default, the endpoint's `latency_ms`.
        repeat: The request was known by its idempotency key and did nothing new, so it is not in a rule's `effects`.
    """

    status: int
    headers: Headers
    chunks: list[Chunk]
    delay_ms: int | None
    repeat: bool

    def __init__(
        self,
        status: int = 200,
        *,
        json: Any = ABSENT,
        body: bytes | str = b"",
        chunks: Iterable[Chunk] | None = None,
        events: Iterable[Any] | None = None,
        gap_ms: int = 10,
        headers: HeadersLike = (),
        delay_ms: int | None = None,
        repeat: bool = False,
    ) -> None:
        if (json is not ABSENT) + bool(body) + (chunks is not None) + (events is not None) > 1:
            raise TypeError("a reply takes only one of `json`, `body`, `chunks` and `events`")
        self.status = status_code(status)
        self.headers = Headers(headers)
        self.delay_ms = None if delay_ms is None else whole_number("delay_ms", delay_ms, 0, MAX_DELAY_MS)
        self.repeat = repeat
        if events is not None:
            self.headers.setdefault("content-type", "text/event-stream")
            chunks = (Chunk(bytes(event if isinstance(event, Event) else Event(event)), gap_ms) for event in events)
        self.chunks = [Chunk(content(self.headers, body, json))] if chunks is None else list(chunks)

    @property
    def body(self) -> bytes:
        return b"".join(chunk.data for chunk in self.chunks)

    def json(self) -> Any:
        """The body as JSON, or None if it is not."""
        return parse_json(self.body)

    def repeated(self) -> "Reply":
        """This reply again, for a request that was known by its idempotency key."""
        return Reply(self.status, chunks=self.chunks, headers=self.headers, delay_ms=self.delay_ms, repeat=True)


class Backend(ABC):
    """The world of one trial. Every trial gets a fresh one.

    Make a subclass a dataclass to configure it: its fields are read from the manifest's `with` table.
    """

    def setup(self, seed: int, task: str | None) -> Scenario:
        """Builds the starting state. `task` is set if the manifest lists tasks.

        `seed` is for names, ids and other detail. Draw what can change a verdict with `choose`, `chance` or `pick`.
        """
        return Scenario()

    @abstractmethod
    def serve(self, request: Request, route: Route, now_ms: int) -> Reply:
        """Serves one request. It takes effect now, whatever becomes of the reply."""

    def ledger(self) -> Any:
        """What really happened, as JSON data or dataclasses. Rules see it as `ledger`."""
        return {}
