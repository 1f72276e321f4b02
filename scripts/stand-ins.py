#!/usr/bin/env python3
"""Plays the internet for one command, for tutorials and tests.

    python scripts/stand-ins.py WORLD.py -- COMMAND...

Runs COMMAND (default: $SHELL) behind a loopback HTTPS proxy that connects nowhere. WORLD.py answers every request:

    def handle(host, method, path, headers, body) -> (status, headers, body)

Request header names are lower case, the path includes the query, and calls may come from several threads at once.
Raising ConnectionError drops the connection. An optional ENVIRONMENT dict adds variables for COMMAND.
If STAND_INS_LOG names a file, each request appends `METHOD host path` to it.
"""

import ipaddress
import os
import runpy
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

Handle = Callable[[str, str, str, dict[str, str], bytes], tuple[int, dict[str, str], bytes]]


class Authority:
    """A throwaway CA, whose key never leaves memory."""

    NAME = x509.Name.from_rfc4514_string("CN=Stand-ins CA")

    def __init__(self, folder: Path) -> None:
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.contexts: dict[str, ssl.SSLContext] = {}
        self.lock = threading.Lock()
        self.file = folder / "ca.pem"
        self.file.write_bytes(self.issue(self.key, None))

    def issue(self, key: ec.EllipticCurvePrivateKey, host: str | None) -> bytes:
        """A PEM certificate for a host, or the CA's own, with the extensions that strict verifiers want."""
        ca = host is None
        now = datetime.now(UTC)
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=ca,
            crl_sign=ca,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self.NAME)
            .subject_name(self.NAME if ca else x509.Name.from_rfc4514_string("O=Stand-ins"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=30))
            .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
        )
        if host is not None:
            try:
                name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
            except ValueError:
                name = x509.DNSName(host)
            builder = builder.add_extension(x509.SubjectAlternativeName([name]), critical=False)
            builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def context(self, host: str) -> ssl.SSLContext:
        with self.lock:
            if host not in self.contexts:
                key = ec.generate_private_key(ec.SECP256R1())
                # The ssl module loads keys only from files.
                leaf = self.file.with_name("leaf.pem")
                secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
                leaf.write_bytes(secret + self.issue(key, host))
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(leaf)
                context.set_alpn_protocols(["http/1.1"])
                self.contexts[host] = context
            return self.contexts[host]


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, authority: Authority, world: Handle) -> None:
        super().__init__(("127.0.0.1", 0), Connect)
        self.authority = authority
        self.world = world


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        # Clients hang up and refuse certificates, and report that themselves.
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Leaves stderr to the command."""


class Connect(Handler):
    def do_CONNECT(self) -> None:
        self.close_connection = True
        host = urlsplit(f"//{self.path}").hostname
        if not host:
            self.send_error(400, "CONNECT needs host:port")
            return
        context = self.server.authority.context(host)
        self.send_response_only(200)
        self.end_headers()
        with context.wrap_socket(self.connection, server_side=True) as tls:
            # Inside the tunnel, the address that matters is the one the client asked for.
            Tunnel(tls, (host, 443), self.server)


class Tunnel(Handler):
    def read_exactly(self, size: int) -> bytes:
        data = self.rfile.read(size)
        if len(data) != size:
            raise ConnectionError("the request was cut short")
        return data

    def read_body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self.read_exactly(int(self.headers.get("content-length", "0")))
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.read_exactly(size))
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass  # Trailers.
        return b"".join(chunks)

    def answer(self) -> None:
        host = self.client_address[0]
        try:
            request = self.read_body()
        except ValueError:
            self.send_error(400, "Bad content length or chunk size")
            return
        if log := os.environ.get("STAND_INS_LOG"):
            with open(log, "a", encoding="utf-8") as file:
                file.write(f"{self.command} {host} {self.path}\n")
        asked = {name.lower(): value for name, value in self.headers.items()}
        try:
            status, headers, body = self.server.world(host, self.command, self.path, asked, request)
        except ConnectionError:
            self.close_connection = True
            return
        except Exception:
            traceback.print_exc()
            status, headers, body = 500, {"content-type": "text/plain"}, b"The stand-in failed.\n"
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        has_body = status not in (204, 304)
        if has_body:
            self.send_header("content-length", str(len(body)))
        self.end_headers()
        if has_body and self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = answer


def run(command: list[str], environment: dict[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        print(f"stand-ins: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    # The terminal sends Ctrl-C to the command too, and the proxy must outlive it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for forwarded in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(forwarded, lambda number, _: child.send_signal(number))
    code = child.wait()
    return code if code >= 0 else 128 - code


def main(arguments: list[str]) -> int:
    if not arguments or not Path(arguments[0]).is_file() or arguments[1:2] not in ([], ["--"]):
        print(__doc__, file=sys.stderr)
        return 2
    world = runpy.run_path(arguments[0])
    if not callable(world.get("handle")):
        print(f"stand-ins: {arguments[0]} defines no handle()", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="stand-ins-") as folder:
        authority = Authority(Path(folder))
        proxy = Proxy(authority, world["handle"])
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
        environment |= dict.fromkeys(("HTTPS_PROXY", "https_proxy"), f"http://127.0.0.1:{proxy.server_port}")
        environment |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"), str(authority.file))
        environment |= world.get("ENVIRONMENT", {})
        return run(arguments[2:] or [os.environ.get("SHELL", "/bin/sh")], environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
