"""A server that stands in for Bulwark and answers with whatever bytes a test gives it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Request(NamedTuple):
    host: str
    path: str
    content_type: str
    text: str

    @property
    def data(self) -> Any:
        return json.loads(self.text)


class MockBulwark(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests: list[Request] = []
        self.raw = b""
        self.stay_open = False
        self.received = threading.Event()
        self.client_left = threading.Event()
        self.answer("null")

    def answer(self, body: str, status: int = 200) -> None:
        self.raw = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body.encode())}\r\n\r\n{body}".encode()

    def replay_last_record(self) -> None:
        record = self.requests[-1].data
        self.answer(record["response"], record["status"])


class _Handler(BaseHTTPRequestHandler):
    server: MockBulwark

    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        self.server.requests.append(Request(self.headers["host"], self.path, self.headers["content-type"], text))
        self.server.received.set()
        self.wfile.write(self.server.raw)
        if self.server.stay_open:
            self.rfile.read()
            self.server.client_left.set()
