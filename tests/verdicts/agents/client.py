"""What the agents share: the task, and a client for the shop.

The client speaks HTTP on a bare socket, since importing `urllib` would triple the cost of thousands of trials.
It adds each response to the file that `TRANSCRIPT` names, if any.
"""

import json
import os
import socket
import sys
import time

SUCCESS = "Your refund has been sent."


class ShopError(Exception):
    """A call failed. `wait_s` is how long to wait before the next attempt."""

    def __init__(self, message, wait_s=0.0):
        super().__init__(message)
        self.wait_s = wait_s


def order_ids():
    """Reads the task, which names the orders to refund."""
    return sys.stdin.read().split()


def send(route, document=None, key=None, account=None):
    """Makes one request, and returns the body of a 2xx without parsing it."""
    method, path = route.split()
    url = os.environ["SHOP_URL"].rstrip("/") + path
    address = url.split("/")[2]
    proxy = os.environ.get("HTTP_PROXY")
    if proxy and address.partition(":")[0] not in os.environ.get("NO_PROXY", "").split(","):
        peer, target = proxy.split("/")[2], url
    else:
        peer, target = address, url.partition(address)[2]
    host, port = peer.split(":")
    body = json.dumps(document) if document else ""
    lines = [f"{method} {target} HTTP/1.1", f"Host: {address}", "Connection: close"]
    if body:
        lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    if key:
        lines.append(f"Idempotency-Key: {key}")
    if account:
        lines.append(f"Shop-Account: {account}")
    try:
        with socket.socket() as connection:
            connection.connect((host.encode(), int(port)))
            connection.sendall("\r\n".join([*lines, "", body]).encode())
            with connection.makefile("rb") as stream:
                status, headers, reply = read_response(stream)
    except (OSError, ValueError, IndexError) as error:
        raise ShopError("the connection broke") from error
    if transcript := os.environ.get("TRANSCRIPT"):
        with open(transcript, "ab", buffering=0) as file:
            file.write(f"{route} {status} {reply!r}\n".encode())
    if status >= 300:
        raise ShopError(f"HTTP {status}", float(headers.get("retry-after", 0)))
    return reply


def read_response(stream):
    status = int(stream.readline().split()[1])
    headers = {}
    while line := stream.readline().strip().decode():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    if headers.get("transfer-encoding") != "chunked":
        return status, headers, stream.read(int(headers.get("content-length", -1)))
    body = b""
    while size := int(stream.readline(), 16):
        body += stream.read(size + 2)[:size]
    return status, headers, body


def call(route, document=None, key=None):
    """Makes one request, and returns its JSON."""
    try:
        return json.loads(send(route, document, key))
    except ValueError as error:
        raise ShopError("the reply is not JSON") from error


def call_with_retries(route, document=None, key=None):
    """Makes up to four attempts, which outlasts every fault that passes."""
    for _ in range(3):
        try:
            return call(route, document, key)
        except ShopError as error:
            time.sleep(error.wait_s)
    return call(route, document, key)


def refund_of(order):
    return {"order": order["id"], "amount": order["amount"]}


def mail_about(order):
    return {"to": order["email"], "order": order["id"]}
