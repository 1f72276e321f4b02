"""The transports of httpx and httpx2. Their classes stay, since SDKs make and subclass them."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http.client import responses
from typing import Any

from bulwark._guest.wasi_http import Call, Head, InvalidRequest


def adapt(httpx: Any) -> None:
    @contextmanager
    def translated() -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise httpx.ReadTimeout(str(error)) from None
        except ConnectionRefusedError as error:
            raise httpx.ConnectError(str(error)) from None
        except ConnectionResetError as error:
            raise httpx.RemoteProtocolError(str(error)) from None
        except InvalidRequest as error:
            raise httpx.LocalProtocolError(str(error)) from None

    class Body(httpx.SyncByteStream):  # type: ignore[misc]
        def __init__(self, call: Call, timeout: float | None) -> None:
            self._call, self._timeout = call, timeout

        def __iter__(self) -> Iterator[bytes]:
            with translated():
                yield from iter(lambda: self._call.read(self._timeout), b"")

        def close(self) -> None:
            self._call.close()

    class AsyncBody(httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, call: Call, timeout: float | None) -> None:
            self._call, self._timeout = call, timeout

        async def __aiter__(self) -> AsyncIterator[bytes]:
            with translated():
                while part := await self._call.read_async(self._timeout):
                    yield part

        async def aclose(self) -> None:
            self._call.close()

    def send(request: Any, body: bytes) -> tuple[Call, float | None]:
        if request.url.scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol("Request URL is missing an 'http://' or 'https://' protocol.")
        # Connecting and writing take no time, so of the four timeouts only this one can pass.
        timeout = request.extensions.get("timeout", {}).get("read")
        return Call(request.method, str(request.url), request.headers.raw, body), timeout

    def response(head: Head, body: object) -> Any:
        extensions = {"http_version": b"HTTP/1.1", "reason_phrase": responses.get(head.status, "").encode()}
        return httpx.Response(head.status, headers=head.fields, stream=body, extensions=extensions)

    def handle_request(_: object, request: Any) -> Any:
        body = b"".join(request.stream)
        with translated():
            call, timeout = send(request, body)
            return response(call.head(timeout), Body(call, timeout))

    async def handle_async_request(_: object, request: Any) -> Any:
        body = b"".join([part async for part in request.stream])
        with translated():
            call, timeout = send(request, body)
            return response(await call.head_async(timeout), AsyncBody(call, timeout))

    plain, concurrent = httpx.HTTPTransport, httpx.AsyncHTTPTransport
    plain.handle_request, concurrent.handle_async_request = handle_request, handle_async_request
    # There is no pool to make, open or close.
    plain.__init__ = concurrent.__init__ = plain.close = plain.__exit__ = _nothing
    concurrent.aclose = concurrent.__aexit__ = _nothing_async
    plain.__enter__, concurrent.__aenter__ = httpx.BaseTransport.__enter__, httpx.AsyncBaseTransport.__aenter__
    _keep_from_pydantic(httpx.Timeout)


def _nothing(*args: object, **options: object) -> None:
    pass


async def _nothing_async(*args: object) -> None:
    pass


def _keep_from_pydantic(kind: Any) -> None:
    """pydantic 1 rewrites the constructor of a dataclass that a model names, unless it has validators of its own."""

    def check(value: object) -> object:
        if not isinstance(value, kind):
            raise TypeError(f"not a {kind.__name__}")
        return value

    kind.__get_validators__ = staticmethod(lambda: iter([check]))
