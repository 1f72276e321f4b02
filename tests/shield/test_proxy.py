"""Shield and `record` are faithful proxies: the service and the agent see what they would with nothing between them."""

import gzip
import json
import runpy
import sys
import threading
from dataclasses import dataclass
from subprocess import CompletedProcess

import pytest
from websockets.sync.server import serve

from fixtures.protocol_agents.aws import UPLOAD
from support.http_services import FIXES, JSON, KEY, Ledger, agent, declare, is_signed, manifest, run, sender
from support.project import STAND_INS, Project
from support.shield import PROXIED_HOST, Service, fix

PROXIES = ["shield", "shield with fixes", "record"]


@dataclass
class Trip:
    """One run of an agent: its folder, the lines that it printed, what its service received, and how it ended."""

    project: Project
    printed: list[str]
    received: list
    ran: CompletedProcess


def travel(way, project, url, routes, command, fixes=FIXES, env=None):
    """Runs an agent directly or behind one of `PROXIES`. Returns the lines that it printed, and how it ended."""
    if way == "record":
        # The real run's files are saved, and those of the replay that follows are not.
        script = '"$@" >printed; cat printed'
        ran = run(project, "bulwark", "record", "--", "sh", "-c", script, "sh", *command, env=env)
        [printed] = project.folder.glob(".bulwark/recorded-files/*/printed")
        return printed.read_text(encoding="utf-8").splitlines(), ran
    declare(project, url, routes, fixes if way == "shield with fixes" else [])
    ran = run(project, *([] if way == "direct" else ["bulwark", "shield", "--"]), *command, env=env)
    return ran.stdout.splitlines(), ran


PACKED = gzip.compress(json.dumps({"items": ["tea"] * 50}, indent=1).encode(), mtime=0)
HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "x-hop"}
LATIN_1, UTF_8 = "caf\xe9", "café".encode().decode("latin-1")
# Each is a call, as `sender` takes it, and the header lines and the body of its response. Its name is its path.
CASES = {
    "head": ({"method": "HEAD"}, [], b"x" * 5000),
    "empty-post": ({}, [], b""),
    "empty-put": ({"method": "PUT"}, [], b""),
    "bare": ({"method": "GET", "headers": {"Accept": None}}, [JSON], b"{}"),
    "query": ({"method": "GET", "query": "?b=%2f%2F+%20&a=&a&q='x'|[y]&%7E=~"}, [JSON], b"{}"),
    "spelling": ({"data": '{"b":1e2 ,\n"a":"\\u00e9", "n":12345678901234567890123}'}, [JSON], b'{"b":1.0 , "a":1E400}'),
    "chunks": ({"chunks": ["one", "two"]}, [JSON], b"{}"),
    "bytes": (
        {"method": "GET", "headers": {"X-Old": LATIN_1, "X-New": UTF_8}},
        [("x-old", LATIN_1), ("x-new", UTF_8)],
        b"\xff\xfe",
    ),
    "cookies": (
        {"method": "GET"},
        [("set-cookie", "b=1; Expires=Thu, 01 Jan 2099 00:00:00 GMT"), ("set-cookie", "a=2")],
        b"",
    ),
    "hops": (
        {"method": "GET", "headers": {"Connection": "x-hop", "X-Hop": "1", "Keep-Alive": "timeout=5", "X-End": "1"}},
        [("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "timeout=5"), ("x-end", "1")],
        b"",
    ),
    "packed": ({"method": "GET"}, [JSON, ("content-encoding", "gzip"), ("etag", '"v1-gzip"')], PACKED),
    "packed-write": ({"json": {"item": "tea"}}, [JSON, ("content-encoding", "gzip")], PACKED),
}


def end_to_end(lines):
    """The order of lines counts only among those of one name. A service's port is its own."""
    return sorted((tuple(line) for line in lines if line[0] not in {*HOP_BY_HOP, "host"}), key=lambda line: line[0])


def plain_trip(way, folder):
    project = Project(folder)
    routes = {name: f"{call.get('method', 'POST')} /{name}" for name, (call, *_) in CASES.items()}
    fixes = [fix("validate-body", ["packed", "packed-write"], require=["/items"]), *FIXES]
    with Ledger() as service:
        service.behave = lambda call: call.reply_exactly(200, *CASES[call.path[1:].partition("?")[0]][1:])
        calls = [dict(call) for call, *_ in CASES.values()]
        for name, call in zip(CASES, calls, strict=True):
            call["url"] = f"{service.url}/{name}{call.pop('query', '')}"
        printed, ran = travel(way, project, service.url, routes, sender(project, calls), fixes)
    assert len(printed) == len(CASES), ran.stderr
    assert {request.headers["host"] for request in service.received} == {service.address}
    return Trip(project, printed, service.received, ran)


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    return plain_trip("direct", tmp_path_factory.mktemp("direct"))


@pytest.fixture(scope="module", params=PROXIES)
def way(request):
    return request.param


@pytest.fixture(scope="module")
def proxied(way, tmp_path_factory):
    return plain_trip(way, tmp_path_factory.mktemp("proxied"))


def requests_of(trip, case):
    return [request for request in trip.received if request.path.partition("?")[0] == f"/{case}"]


def response_of(trip, case):
    return json.loads(trip.printed[list(CASES).index(case)])


class TestPlainHttp:
    @pytest.mark.parametrize("case", CASES)
    def test_the_service_sees_the_same_request(self, way, direct, proxied, case):
        (sent,), (got,) = requests_of(direct, case), requests_of(proxied, case)
        # `idempotency` gives a write its key.
        lines = [line for line in got.lines if line[0] != KEY or way != "shield with fixes"]
        assert (got.method, got.path, got.body) == (sent.method, sent.path, sent.body)
        if case != "chunks":
            assert end_to_end(lines) == end_to_end(sent.lines)

    @pytest.mark.parametrize("case", CASES)
    def test_the_agent_sees_the_same_response(self, direct, proxied, case):
        sent, got = response_of(direct, case), response_of(proxied, case)
        assert (got["status"], got.get("body")) == (200, sent["body"])
        assert end_to_end(got["lines"]) == end_to_end(sent["lines"])

    def test_hop_by_hop_headers_go_no_further(self, proxied):
        (request,) = requests_of(proxied, "hops")
        for lines in (request.lines, response_of(proxied, "hops")["lines"]):
            assert [line for line in lines if line[0] in ("x-hop", "keep-alive") or line[1] == "x-hop"] == []

    def test_the_command_succeeds(self, proxied):
        assert proxied.ran.returncode == 0, proxied.ran.stdout + proxied.ran.stderr


AWS_ROUTES = {
    "put": "PUT /reports/{key}",
    "head": "HEAD /reports/{key}",
    "call": "POST /",
    "cbor": "POST /service/{service}/operation/{operation}",
}
AWS_JOBS = {"put_object": '"v1"', "head_object": len(UPLOAD), "put_metrics": 200, "sign_accept_encoding": 200}


def play_aws(call):
    if not is_signed(call.seen):
        call.reply_exactly(403, [])
    elif call.command == "POST":
        call.reply_exactly(200, [line for line in call.seen.lines if line[0] == "smithy-protocol"])
    else:
        call.reply_exactly(200, [("etag", '"v1"')], UPLOAD if call.command == "HEAD" else b"")


@pytest.fixture(scope="module")
def aws(way, tmp_path_factory):
    """boto3's trip. It uses TLS, since only then does it send an upload as `aws-chunked`."""
    authority = runpy.run_path(str(STAND_INS))["Authority"](tmp_path_factory.mktemp("authority"))
    project = Project(tmp_path_factory.mktemp("aws"))
    with Ledger(authority.context(PROXIED_HOST)) as service:
        service.behave = play_aws
        command = agent(project, "aws", service.url, *AWS_JOBS)
        trust = dict.fromkeys(["SSL_CERT_FILE", "AWS_CA_BUNDLE"], str(authority.file))
        printed, ran = travel(way, project, service.url, AWS_ROUTES, command, env=trust)
    return Trip(project, printed, service.received, ran)


class TestAws:
    @pytest.mark.parametrize("job", AWS_JOBS)
    def test_a_signed_call_is_accepted(self, aws, job):
        assert f"{job} {AWS_JOBS[job]}" in aws.printed, aws.ran.stderr

    def test_each_arrives_once_in_its_own_encoding(self, aws):
        assert [request.headers.get("content-encoding") for request in aws.received] == [
            "aws-chunked",
            None,
            "gzip",
            None,
        ]
        upload, _, metrics, signed = aws.received
        assert upload.body.startswith(b"%x\r\n%s\r\n0\r\nx-amz-checksum-" % (len(UPLOAD), UPLOAD))
        assert b"queue-length-599" in gzip.decompress(metrics.body)
        assert "accept-encoding;" in signed.headers["authorization"]

    def test_the_command_succeeds_and_a_recording_replays(self, way, aws):
        assert aws.ran.returncode == 0, aws.ran.stdout + aws.ran.stderr
        if way == "record":
            replayed = run(aws.project, "bulwark", "replay", "--json", "--seed", "1", "--allow-network")
            assert replayed.returncode == 0, replayed.stdout + replayed.stderr
            for job in AWS_JOBS:
                assert json.dumps(f"{job} {AWS_JOBS[job]}")[1:-1] in replayed.stdout


@pytest.mark.parametrize("base", ["'{url}'", "os.environ.get('SHOP_URL', '{url}')"], ids=["proxy", "variable"])
def test_a_websocket_passes(project, way, base):
    heard = []

    def shout(connection):
        connection.send("Welcome.")
        for message in connection:
            heard.append(message)
            connection.send(message.upper())

    with serve(shout, PROXIED_HOST, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://{PROXIED_HOST}:{server.socket.getsockname()[1]}"
        project.write(
            "agent.py",
            f"""
            import os
            from websockets.sync.client import connect

            with connect({base.format(url=url)}.replace("http", "ws") + "/live") as connection:
                print(connection.recv())
                for message in ("one", "two"):
                    connection.send(message)
                    print(connection.recv())
            """,
        )
        printed, ran = travel(way, project, url, {"live": "GET /live"}, [sys.executable, "agent.py"])
    assert (printed, heard) == (["Welcome.", "ONE", "TWO"], ["one", "two"]), ran.stderr


class TestNoProxy:
    EXEMPT_HOST = "127.0.0.3"

    @pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
    @pytest.mark.parametrize("entry", ["other.test", PROXIED_HOST, "{address}", "127.0.0.2/31", "*"])
    def test_an_exempt_host_is_reached_but_a_declared_service_stays_behind_shield(self, project, variable, entry):
        with Ledger() as service, Service(self.EXEMPT_HOST) as exempt:
            declare(project, service.url, {"pay": "POST /pay"}, [fix("guard", "pay", allow="false")])
            command = sender(project, [{"url": f"{url}/pay"} for url in (exempt.url, service.url)])
            listed = f"{entry.format(address=service.address)}, {self.EXEMPT_HOST}"
            ran = run(project, "bulwark", "shield", "--", *command, env={variable: listed})
        assert [json.loads(line)["status"] for line in ran.stdout.splitlines()] == [200, 403], ran.stderr
        assert (exempt.routes, service.routes) == (["POST /pay"], [])

    def test_a_domain_is_dropped_only_if_it_covers_a_service(self, project):
        declare(project, "https://api.shop.test", {"pay": "POST /pay"})
        covering, others = {"shop.test", ".shop.test", "API.shop.test"}, {"cdn.shop.test", ".corp.test"}
        ran = run(project, "bulwark", "shield", "--", "env", env={"NO_PROXY": ",".join(covering | others)})
        variables = dict(line.partition("=")[::2] for line in ran.stdout.splitlines())
        for name in ("NO_PROXY", "no_proxy"):
            assert set(variables[name].split(",")) & (covering | others) == others

    def test_record_hears_an_exempt_host_too(self, project):
        """Otherwise every trial would call it for real."""
        with Ledger() as service, Service(self.EXEMPT_HOST) as exempt:
            command = sender(project, [{"method": "GET", "url": f"{url}/stock"} for url in (exempt.url, service.url)])
            _, ran = travel("record", project, service.url, {}, command, env={"NO_PROXY": self.EXEMPT_HOST})
        assert exempt.routes == service.routes == ["GET /stock"], ran.stderr
        assert [one["url"] for one in manifest(project)["services"].values()] == [exempt.url, service.url]
