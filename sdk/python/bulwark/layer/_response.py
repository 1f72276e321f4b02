"""A response whose body may still be arriving."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from bulwark._messages import ABSENT, Headers, HeadersLike, as_bytes, content, parse_json, status_code


class Disconnected(ConnectionError):
    """The connection broke, before the head or within a body. Raise it to break the caller's."""


class Response:
    """Has `json` or a `body`. A body that is an async iterable goes out chunk by chunk, as it yields.

    One from `next` whose body a layer leaves alone is relayed by the host, with its chunks and their timing.
    """

    def __init__(
        self,
        status: int = 200,
        *,
        json: Any = ABSENT,
        body: bytes | str | AsyncIterable[bytes | str] = b"",
        headers: HeadersLike = (),
    ) -> None:
        self.status = status_code(status)
        self.headers = Headers(headers)
        # The body is what has been read, and then the rest. A `read` that times out therefore loses nothing.
        self._read: list[bytes] = []
        self._rest: AsyncIterator[bytes | str] | None = None
        self._broken = False
        if not isinstance(body, AsyncIterable):
            self._read.append(content(self.headers, body, json))
        elif json is ABSENT:
            self._rest = aiter(body)
        else:
            raise TypeError("a message takes `body` or `json`, not both")

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_event_stream(self) -> bool:
        return self.headers.get("content-type", "").lower().startswith("text/event-stream")

    @property
    def is_whole(self) -> bool:
        """Whether all of the body is here, so that reading it holds nothing back."""
        return self._rest is None

    async def read(self) -> bytes:
        """Waits for the whole body, and keeps it. Raises Disconnected if it breaks off."""
        while (chunk := await self._next_chunk()) is not None:
            self._read.append(chunk)
        return b"".join(self._read)

    async def json(self) -> Any:
        """Waits for the whole body, and gives it as JSON, or None if it is not."""
        return parse_json(await self.read())

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body's chunks as they arrive, which are not kept. Raises Disconnected if it breaks off."""
        while self._read:
            yield self._read.pop(0)
        while (chunk := await self._next_chunk()) is not None:
            yield chunk

    async def _next_chunk(self) -> bytes | None:
        if self._rest is None:
            return None
        # An iterator that has raised looks finished, and a cut body must never pass for a whole one.
        if self._broken:
            raise Disconnected("the body broke off")
        try:
            return as_bytes(await anext(self._rest))
        except StopAsyncIteration:
            self._rest = None
            return None
        except Disconnected:
            self._broken = True
            raise

    def __repr__(self) -> str:
        return f"<Response {self.status}>"


def unread_body(response: Response) -> AsyncIterator[bytes | str] | None:
    """The iterator of a streamed body, if it holds all that is left to send."""
    return None if response._read or response._broken else response._rest
