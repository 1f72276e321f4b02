"""One HTTP call over wasi:http, blocking or async, with timeouts on the trial's clock."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from componentize_py_types import Err  # type: ignore[import-not-found]
from wit_world.imports import outgoing_handler, streams, types  # type: ignore[import-not-found]

from bulwark._guest import agent_loop

T = TypeVar("T")
Fields = list[tuple[bytes, bytes]]

_READ_BYTES = 1 << 16
# The host owns the connection and the framing, and refuses these.
_HOP_BY_HOP = {
    b"connection",
    b"content-length",
    b"host",
    b"http2-settings",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"transfer-encoding",
    b"upgrade",
}
_METHODS = {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"}


class InvalidRequest(ValueError):
    pass


class Head(NamedTuple):
    status: int
    fields: Fields


class Call:
    """Sent as it is made. Closing it, or losing it, tells the service that nobody is waiting.

    Waiting raises TimeoutError, ConnectionRefusedError for a host that is not a service, or ConnectionResetError.
    """

    def __init__(self, method: str, url: str, fields: Iterable[tuple[bytes, bytes]], body: bytes) -> None:
        # Dropping a handle before its children traps, so they are never left to the garbage collector's order.
        self._handles: list[Any] = []
        self._drop_handles = weakref.finalize(self, _drop, self._handles)
        self._stream: Any = None
        self._future = self._hold(_send(method, url, fields, body))
        self.pollable = self._hold(self._future.subscribe())

    def head(self, timeout: float | None) -> Head:
        return self._wait(self._try_head, timeout)

    async def head_async(self, timeout: float | None) -> Head:
        return await self._wait_async(self._try_head, timeout)

    def read(self, timeout: float | None) -> bytes:
        """The next part of the body, which is empty at its end."""
        return self._wait(self._try_read, timeout)

    async def read_async(self, timeout: float | None) -> bytes:
        return await self._wait_async(self._try_read, timeout)

    def close(self) -> None:
        self.pollable = None
        self._drop_handles()

    def _wait(self, attempt: Callable[[], T | None], timeout: float | None) -> T:
        try:
            while (result := attempt()) is None:
                if not agent_loop.ready([self.pollable], timeout):
                    raise TimeoutError("timed out")
            return result
        except BaseException:
            self.close()
            raise

    async def _wait_async(self, attempt: Callable[[], T | None], timeout: float | None) -> T:
        try:
            while (result := attempt()) is None:
                if not await agent_loop.readable(self, timeout):
                    raise TimeoutError("timed out")
            return result
        except BaseException:
            self.close()
            raise

    def _hold(self, handle: T) -> T:
        self._handles.append(handle)
        return handle

    def _check_open(self) -> None:
        if self.pollable is None:
            raise ConnectionResetError("the connection is closed")

    def _try_head(self) -> Head | None:
        self._check_open()
        if (taken := self._future.get()) is None:
            return None
        if isinstance(taken.value, Err):
            raise _failure(taken.value.value)
        response = self._hold(taken.value.value)
        with response.headers() as headers:
            fields = [(name.encode(), value) for name, value in headers.entries()]
        self._stream = self._hold(self._hold(response.consume()).stream())
        self.pollable = self._hold(self._stream.subscribe())
        return Head(response.status(), fields)

    def _try_read(self) -> bytes | None:
        self._check_open()
        try:
            return self._stream.read(_READ_BYTES) or None
        except Err as error:
            if isinstance(error.value, streams.StreamError_Closed):
                return b""
        raise ConnectionResetError("peer closed connection without sending complete message body")


def _drop(handles: list[Any]) -> None:
    while handles:
        handles.pop().__exit__(None, None, None)


def _failure(code: object) -> OSError:
    if isinstance(code, types.ErrorCode_ConnectionTerminated):
        return ConnectionResetError("Server disconnected without sending a response.")
    return ConnectionRefusedError(f"the request was refused: {type(code).__name__.removeprefix('ErrorCode_')}")


def _send(method: str, url: str, fields: Iterable[tuple[bytes, bytes]], body: bytes) -> Any:
    request = _request(method, url, fields, len(body))
    outgoing = request.body()
    try:
        future = outgoing_handler.handle(request, None)
    except Err as error:
        raise _failure(error.value) from None
    # If the host stops reading, the future says why.
    with suppress(Err):
        with outgoing.write() as stream, stream.subscribe() as writable:
            sent = 0
            while sent < len(body):
                writable.block()
                part = body[sent : sent + stream.check_write()]
                stream.write(part)
                sent += len(part)
        types.OutgoingBody.finish(outgoing, None)
    return future


def _request(method: str, url: str, fields: Iterable[tuple[bytes, bytes]], length: int) -> Any:
    parts = urlsplit(url)
    kept = [(name.decode("latin-1"), value) for name, value in fields if name.lower() not in _HOP_BY_HOP]
    if length:
        kept.append(("content-length", str(length).encode()))
    try:
        request = types.OutgoingRequest(types.Fields.from_list(kept))
        known = method in _METHODS
        request.set_method(getattr(types, f"Method_{method.title()}")() if known else types.Method_Other(method))
        request.set_scheme(types.Scheme_Https() if parts.scheme == "https" else types.Scheme_Http())
        request.set_authority(parts.netloc.rpartition("@")[2])
        request.set_path_with_query((parts.path or "/") + (f"?{parts.query}" if parts.query else ""))
    except Err:
        raise InvalidRequest(f"{method} {url} has an illegal method, address or header") from None
    return request
