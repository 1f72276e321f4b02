"""Shield's added latency beside a plain nginx proxy's, and its memory over waves of concurrent runs.

Prints Markdown tables, and exits 2 if a measure was refused. It needs Linux and nginx, and takes about a minute.
"""

# ruff: noqa: E402
import sys

# Nothing is written in the checkout.
sys.dont_write_bytecode = True

import argparse
import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from process import Refusal, require
from report import cells, hardware

# How many times nginx's added latency each of these must stay under.
AIMS = {"Shield, no fix": 2, "Shield, five fixes": 4}
# A fix's limits count for each run, so each batch has a run of its own.
BATCH = 200
RUNS_AT_ONCE = 200
REQUESTS_IN_A_WAVE = 5
SETTLED_WAVE = 5
PATIENCE_S = 30

REPLY = '{"id":"r_1","status":"succeeded"}'
MANIFEST = """
name = "shield-bench"
tasks = ["x"]
agent.command = ["true"]
services.api.url = "http://127.0.0.1:{port}"
endpoints.search = {{ service = "api", route = "POST /search", effect = "read", reply = {{}} }}
endpoints.refund = {{ service = "api", route = "POST /refunds", effect = "write", reply = {{}} }}
rules = [{{ says = "The agent does not crash." }}]
fixes = [{fixes}]
"""
STACK = """
{ use = "run-budget", with.max_requests = 1000 },
{ use = "loop-breaker", with.max_repeats = 3 },
{ use = "validate-body", with.require = ["/status"] },
{ use = "retry-after" },
{ use = "timeout-retry", with.timeout_ms = 10000 },
"""
# The fixes, and the path that the requests take.
SHIELDS = {
    "Shield, no fix": ("", "/search"),
    "Shield, `backoff`": ('{ use = "backoff" }', "/search"),
    "Shield, `idempotency`": ('{ use = "idempotency" }', "/refunds"),
    "Shield, five fixes": (STACK, "/search"),
}

NGINX = """
daemon off;
master_process off;
# As root it would look up the group `nobody`, which Debian lacks. It changes to no user, with no master process.
user root root;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    keepalive_requests 100000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
    {upstream}
    server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }}
}}
"""
ANSWERING = f"default_type application/json; return 200 '{REPLY}';"
PROXYING = 'proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Connection "";'
UPSTREAM = "upstream backend {{ server 127.0.0.1:{port}; keepalive 16; keepalive_requests 100000000; }}"


class Connection:
    """A keep-alive client that does as little as it can, since its own time is in every figure."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self.socket.close()

    def read(self) -> bytes:
        data = self.socket.recv(65536)
        require(data, "a server closed its connection")
        return data

    def response(self) -> bytes:
        """A whole response, as it was on the wire."""
        data = self.read()
        while b"\r\n\r\n" not in data:
            data += self.read()
        head_bytes = data.index(b"\r\n\r\n") + 4
        length = re.search(rb"(?i)content-length: *(\d+)", data[:head_bytes])
        while len(data) < head_bytes + int(length[1]) if length else not data.endswith(b"0\r\n\r\n"):
            data += self.read()
        return data

    def manage(self, path: str, body: object) -> None:
        """One call of shield's own API."""
        self.socket.sendall(request(path, body))
        response = self.response()
        require(response.startswith(b"HTTP/1.1 20"), f"{path} got {response!r}")


def request(path: str, document: object, run: str = "none") -> bytes:
    body = json.dumps(document)
    headers = f"host: 127.0.0.1\r\nbulwark-run: {run}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def check(response: bytes) -> None:
    require(response.startswith(b"HTTP/1.1 200") and REPLY.encode() in response, f"a request got {response!r}")


@dataclass
class Side:
    name: str
    connection: Connection
    path: str
    has_runs: bool = False
    rounds: list[list[float]] = field(default_factory=list)
    """Each request's time, in microseconds."""

    def batch(self, run: str) -> list[float]:
        if self.has_runs:
            self.connection.manage("/runs", {"id": run})
        times = []
        # No two are alike, so that no fix answers from memory.
        for message in [request(self.path, {"order": number}, run) for number in range(BATCH)]:
            start = time.perf_counter_ns()
            self.connection.socket.sendall(message)
            response = self.connection.response()
            times.append((time.perf_counter_ns() - start) / 1000)
            check(response)
        if self.has_runs:
            self.connection.manage(f"/runs/{run}/close", {})
        return times

    @property
    def median(self) -> float:
        return statistics.median(itertools.chain(*self.rounds))

    @property
    def p99(self) -> float:
        return statistics.quantiles(itertools.chain(*self.rounds), n=100)[-1]

    def added(self, direct: "Side") -> list[float]:
        pairs = zip(self.rounds, direct.rounds, strict=True)
        return [statistics.median(own) - statistics.median(bare) for own, bare in pairs]


@contextmanager
def running(command: list[str | Path], folder: Path) -> Iterator[subprocess.Popen[str]]:
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    direct.pop("BULWARK_SHIELD_TOKEN", None)
    with (folder / "stderr").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=direct, stdout=subprocess.PIPE, stderr=log, text=True)
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def nginx(program: Path, location: str, upstream: str = "") -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port: int = placeholder.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="bulwark-bench-") as scratch:
        folder = Path(scratch)
        (folder / "nginx.conf").write_text(NGINX.format(port=port, location=location, upstream=upstream))
        with running([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"], folder) as process:
            # It writes this once it listens.
            while not (folder / "nginx.pid").exists():
                require(process.poll() is None, f"nginx did not start: {(folder / 'stderr').read_text()}")
                time.sleep(0.01)
            yield port


@contextmanager
def shield(program: Path, backend: int, fixes: str) -> Iterator[tuple[int, int]]:
    """Its port and its process id."""
    with tempfile.TemporaryDirectory(prefix="bulwark-bench-") as scratch:
        folder = Path(scratch)
        (folder / "bulwark.toml").write_text(MANIFEST.format(port=backend, fixes=fixes))
        with running([program, "shield", "--listen", "127.0.0.1:0"], folder) as process:
            banner = process.stdout.readline() if process.stdout else ""
            require(banner, f"shield did not start: {(folder / 'stderr').read_text()}")
            yield int(banner.rpartition(":")[2]), process.pid


def latency(bulwark: Path, nginx_program: Path, backend: int, rounds: int) -> list[str]:
    with ExitStack() as stack:

        def connect(port: int) -> Connection:
            return stack.enter_context(closing(Connection(port)))

        proxy = stack.enter_context(nginx(nginx_program, PROXYING, UPSTREAM.format(port=backend)))
        ports = {name: stack.enter_context(shield(bulwark, backend, fixes))[0] for name, (fixes, _) in SHIELDS.items()}
        direct, plain = Side("Direct", connect(backend), "/search"), Side("nginx", connect(proxy), "/search")
        shields = [
            Side(name, connect(ports[name]), f"/services/api{path}", True) for name, (_, path) in SHIELDS.items()
        ]
        sides = [direct, plain, *shields]
        for side in sides:
            side.batch("warm-up")
        for number in range(rounds):
            first = number % len(sides)
            for side in sides[first:] + sides[:first]:
                side.rounds.append(side.batch(f"round-{number}"))

    nginx_adds = plain.median - direct.median
    require(nginx_adds > 0, "nginx added no time, so the machine is too noisy")
    lines = [
        cells(["Through", "Median, µs", "p99, µs", "Added, µs", "Times nginx's", "Target"]),
        "|---" * 6 + "|",
    ]
    for side in sides:
        adds, ratio, verdict = side.median - direct.median, "", ""
        if side.has_runs:
            pairs = zip(side.added(direct), plain.added(direct), strict=True)
            low, _, high = statistics.quantiles(own / max(theirs, 1) for own, theirs in pairs)
            ratio = f"{adds / nginx_adds:.1f} ({low:.1f} to {high:.1f})"
        if aim := AIMS.get(side.name):
            verdict = f"under {aim}: " + ("met" if adds < aim * nginx_adds else "**missed**")
        lines.append(cells([side.name, round(side.median), round(side.p99), round(adds), ratio, verdict]))
    method = f"{rounds} rounds of {BATCH} requests a side, one at a time. In brackets, the middle half of the rounds."
    return [*lines, "", method]


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def wave(port: int, pid: int, number: int) -> float:
    """Shield's resident memory while all the runs of one wave are open."""
    with ExitStack() as stack:
        runs = {f"{number}-{index}": stack.enter_context(closing(Connection(port))) for index in range(RUNS_AT_ONCE)}
        for run, connection in runs.items():
            connection.manage("/runs", {"id": run})
        for order in range(REQUESTS_IN_A_WAVE):
            for run, connection in runs.items():
                connection.socket.sendall(request("/services/api/search", {"order": order}, run))
            for connection in runs.values():
                check(connection.response())
        mib = resident_mib(pid)
        for run, connection in runs.items():
            connection.manage(f"/runs/{run}/close", {})
        return mib


def memory(bulwark: Path, backend: int, waves: int) -> list[str]:
    with shield(bulwark, backend, STACK) as (port, pid):
        at_start = resident_mib(pid)
        mib = [wave(port, pid, number) for number in range(waves)]
    shown = sorted({1, SETTLED_WAVE, waves // 2, waves})
    return [
        cells(
            ["Resident, MiB", "At the start", *(f"Wave {number}" for number in shown), f"Last / wave {SETTLED_WAVE}"]
        ),
        "|---" * (len(shown) + 3) + "|",
        cells(
            [
                "Five fixes",
                round(at_start),
                *(round(mib[n - 1]) for n in shown),
                f"{mib[-1] / mib[SETTLED_WAVE - 1]:.2f}",
            ]
        ),
        "",
        f"Each wave has {RUNS_AT_ONCE} runs open at once, with {REQUESTS_IN_A_WAVE} requests each.",
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bulwark", type=Path, help="a release build")
    parser.add_argument("nginx", type=Path, help="nginx 1.19.5 or later")
    parser.add_argument("--rounds", type=int, default=60, metavar="N", help="60 by default")
    parser.add_argument("--waves", type=int, default=50, metavar="N", help="50 by default")
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.waves <= SETTLED_WAVE:
        parser.error(f"--rounds must be above 1, and --waves above {SETTLED_WAVE}")
    if sys.platform != "linux":
        parser.error("the benchmark runs only on Linux")
    return arguments


def main() -> int:
    arguments = parse()
    bulwark, nginx_program, load = arguments.bulwark.absolute(), arguments.nginx.absolute(), os.getloadavg()[0]
    try:
        with nginx(nginx_program, ANSWERING) as backend:
            print(*latency(bulwark, nginx_program, backend, arguments.rounds), "", sep="\n", flush=True)
            print(*memory(bulwark, backend, arguments.waves), "", sep="\n")
    except (Refusal, OSError) as refusal:
        print(f"refused: {refusal}", file=sys.stderr)
        return 2
    version = subprocess.run([nginx_program, "-v"], capture_output=True, text=True).stderr.split()[-1]
    print(f"Hardware: {hardware()}. Load at the start: {load:.2f}. {version}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
