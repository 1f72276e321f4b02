"""A local stand-in for Dodo Payments that carries out every refund, and answers the first one late.

It prints its address, and then a line for each refund. `GET /refunds` lists those made so far.
It answers with the reply in `bulwark.toml`, and knows no idempotency keys.
"""

import argparse
import json
import threading
import time
import tomllib
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

Refund = dict[str, object]
MANIFEST = Path(__file__).with_name("bulwark.toml")


class Payments(ThreadingHTTPServer):
    def __init__(self, port: int, late_s: float) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.late_s = late_s
        self.template: Refund = tomllib.loads(MANIFEST.read_text("utf-8"))["endpoints"]["refund"]["reply"]["json"]
        self.refunds: list[Refund] = []
        self.lock = threading.Lock()

    def refund(self, payment_id: str) -> Refund:
        with self.lock:
            number = len(self.refunds) + 1
            refund = self.template | {"refund_id": f"ref_{number}", "payment_id": payment_id}
            self.refunds.append(refund)
            print(f"Refunded {payment_id}. Refunds so far: {number}", flush=True)
        if number == 1:
            time.sleep(self.late_s)
        return refund


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Payments

    def handle(self) -> None:
        # A client that timed out has hung up by the time that its answer is ready.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if self.path == "/refunds":
            self.answer({"items": self.server.refunds})
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if self.path != "/refunds":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        try:
            payment_id = json.loads(self.rfile.read(int(self.headers.get("content-length", "0"))))["payment_id"]
        except (ValueError, KeyError, TypeError):
            self.send_error(HTTPStatus.UNPROCESSABLE_ENTITY, "The body must be JSON with a payment_id")
            return
        self.answer(self.server.refund(payment_id))

    def answer(self, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Only refunds are printed."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8099, help="8099 by default; 0 takes any")
    parser.add_argument("--late-ms", type=int, default=1200, help="the first answer's delay; 1200 by default")
    arguments = parser.parse_args()
    with Payments(arguments.port, arguments.late_ms / 1000) as server, suppress(KeyboardInterrupt):
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
