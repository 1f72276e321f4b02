"""A socket for `http.client`, and so for urllib, urllib3 and requests: HTTP/1.1 on one side, wasi:http on the other."""

import http.client
import io
import socket
from collections.abc import Callable
from typing import Any

from bulwark._guest.wasi_http import Call, Head


def adapt_stdlib() -> None:
    http.client.HTTPConnection.connect = _connector("http")  # type: ignore[method-assign]
    http.client.HTTPSConnection.connect = _connector("https")  # type: ignore[method-assign]


def adapt_urllib3(urllib3: Any) -> None:
    connection = urllib3.connection
    connection.HTTPConnection.connect = _connector("http")
    connection.HTTPSConnection.connect = _connector("https")


def adapt_requests(requests: Any) -> None:
    # It looks on disk for the bundle of certificates.
    requests.adapters.HTTPAdapter.cert_verify = lambda *args, **kwargs: None


def _connector(scheme: str) -> Callable[..., None]:
    def connect(self: Any) -> None:
        host, port = (self._tunnel_host, self._tunnel_port) if self._tunnel_host else (self.host, self.port)
        host = f"[{host}]" if ":" in host else host
        self.sock = _Socket(f"{scheme}://{host}" + ("" if port == self.default_port else f":{port}"))
        is_set = self.timeout is None or isinstance(self.timeout, int | float)
        self.sock.settimeout(self.timeout if is_set else socket.getdefaulttimeout())
        self.is_verified = self.proxy_is_verified = True  # Or urllib3 warns.

    return connect


class _Socket:
    """Carries one request. Its response says `connection: close`, so that no pool keeps it."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._timeout: float | None = None
        self._written = bytearray()
        self._call: Call | None = None

    def settimeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    def gettimeout(self) -> float | None:
        return self._timeout

    def setsockopt(self, *option: object) -> None:
        pass

    def sendall(self, data: bytes) -> None:
        self._written += data
        end = self._written.find(b"\r\n\r\n")
        if end < 0 or self._call:
            return
        line, *lines = bytes(self._written[:end]).split(b"\r\n")
        fields = [(name, value.strip()) for name, _, value in (line.partition(b":") for line in lines)]
        if (body := _whole_body(self._written, end + 4, {name.lower(): value for name, value in fields})) is not None:
            method, target, _ = line.decode("latin-1").split(" ")
            self._call = Call(method, self._origin + target if target.startswith("/") else target, fields, body)

    def makefile(self, mode: str) -> io.BufferedReader:
        # The response takes over the call, since http.client closes the socket as soon as it has the head.
        call, self._call = self._call, None
        if call is None:
            raise ConnectionResetError("the request's body is shorter than its Content-Length")
        return io.BufferedReader(_Response(call, self))

    def close(self) -> None:
        if self._call:
            self._call.close()


def _whole_body(written: bytearray, start: int, fields: dict[bytes, bytes]) -> bytes | None:
    if b"chunked" not in fields.get(b"transfer-encoding", b"").lower():
        end = start + int(fields.get(b"content-length", 0))
        return bytes(written[start:end]) if len(written) >= end else None
    if not written.endswith(b"0\r\n\r\n"):
        return None
    parts: list[bytearray] = []
    while (end := written.find(b"\r\n", start)) >= 0:
        if not (size := int(written[start:end], 16)):
            return b"".join(parts)
        parts.append(written[end + 2 : end + 2 + size])
        start = end + size + 4
    return None


class _Response(io.RawIOBase):
    """Writes a response out as a server would. A broken connection is an early end, as on the wire."""

    def __init__(self, call: Call, sock: _Socket) -> None:
        self._call, self._socket = call, sock
        self._unread = memoryview(b"")
        self._next = self._head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            try:
                self._unread = memoryview(self._next())
            except ConnectionResetError:
                return 0
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def close(self) -> None:
        self._call.close()
        super().close()

    def _head(self) -> bytes:
        head = self._call.head(self._socket.gettimeout())
        sized = any(name == b"content-length" for name, _ in head.fields)
        self._next = self._part if sized else self._chunk
        framing = [(b"connection", b"close")] + ([] if sized else [(b"transfer-encoding", b"chunked")])
        return _written_out(Head(head.status, head.fields + (framing[:1] if head.status in (204, 304) else framing)))

    def _part(self) -> bytes:
        return self._call.read(self._socket.gettimeout())

    def _chunk(self) -> bytes:
        part = self._part()
        return b"%x\r\n%b\r\n" % (len(part), part)


def _written_out(head: Head) -> bytes:
    line = f"HTTP/1.1 {head.status} {http.client.responses.get(head.status, '')}".encode()
    return b"\r\n".join([line, *(name + b": " + value for name, value in head.fields), b"", b""])
