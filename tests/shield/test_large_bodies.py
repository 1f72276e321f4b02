"""Behind shield, a healthy call goes through once and whole, however large it is and however its bytes arrive."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.http_services import FIXES, JSON, Ledger, declare
from support.shield import PATIENCE_S, finish, fix, frames, serving
from support.watch import control, controlled

BULK_ROUTES = {"upload": "POST /uploads", "pay": "POST /payouts", "export": "GET /export"}
LIMITS = {"body_bytes": 2000}
LARGE = json.dumps({"text": "A line of the export. " * 10_000}).encode()
GUARD = {"on": ["pay"], "protect": ["pay"], "allow": "true"}


def at_once(body, kind="application/json", *lines):
    """Answers with one write, so that shield has all of the body as soon as it has the head."""
    head = ["HTTP/1.1 200 OK", f"content-type: {kind}", f"content-length: {len(body)}", *lines, "", ""]
    return lambda call: call.wfile.write("\r\n".join(head).encode() + body)


class TestLargeBodies:
    @pytest.fixture
    def service(self):
        with Ledger() as service:
            yield service

    @staticmethod
    def post(job, path, body, is_chunked):
        if not is_chunked:
            return job.call(f"POST {path}", body)
        framed = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (body[:1500], body[1500:], b""))
        return finish(job.begin(f"POST {path}", framed, {"transfer-encoding": "chunked"}))

    @pytest.mark.parametrize("is_chunked", [False, True], ids=["with a length", "chunked"])
    @pytest.mark.parametrize("fixes", [[], [fix("validate-body"), *FIXES]], ids=["no fix", "fixes"])
    def test_they_pass_unread_both_ways(self, project, service, fixes, is_chunked):
        def behave(call):
            if is_chunked:
                call.send_head(200, {"content-type": "application/json", "transfer-encoding": "chunked"})
                for piece in (LARGE[:1500], LARGE[1500:], b""):
                    call.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            else:
                call.reply_exactly(200, [JSON], LARGE)

        service.behave = behave
        declare(project, service.url, BULK_ROUTES, fixes, limits=LIMITS)
        with serving(project) as shield:
            job = shield.open()
            replies = [self.post(job, "/uploads", LARGE, is_chunked), job.call("GET /export")]
            replies.append(job.call("POST /payouts", b"{}"))
            assert [(reply.status, reply.text.encode() == LARGE) for reply in replies] == [(200, True)] * 3
            closed = job.close(answer="Done.")
            assert (closed["outcome"], closed["acts"]) == ("answered", [])
        assert [request.body for request in service.received] == [LARGE, b"", b"{}"]

    @pytest.mark.parametrize("size", [2001, 5000])
    def test_one_that_arrives_with_its_head_passes_unread_too(self, project, service, size):
        body = json.dumps("x" * (size - 2)).encode()
        service.behave = at_once(body)
        declare(project, service.url, BULK_ROUTES, [fix("cap-text", max_bytes=10), *FIXES], limits=LIMITS)
        with serving(project) as shield:
            job = shield.open()
            replies = [job.call("GET /export"), job.call("POST /payouts", b"{}")]
            assert [(reply.status, reply.text.encode() == body) for reply in replies] == [(200, True)] * 2
            assert job.close(answer="Done.")["acts"] == []
        assert service.routes == ["GET /export", "POST /payouts"]

    def test_a_fixs_edit_may_take_a_response_over_the_limit(self, project, service):
        service.behave = at_once(json.dumps("x" * 1998).encode())
        declare(project, service.url, BULK_ROUTES, [fix("cap-text", max_bytes=1997)], limits=LIMITS)
        with serving(project) as shield:
            assert shield.open().call("GET /export").json == "x" * 1997 + " [cut]"

    @pytest.mark.parametrize("megabytes", [0.01, 20])
    def test_a_compressed_stream_may_unpack_to_any_size(self, project, service, megabytes):
        events = frames(["x" * 1000] * int(megabytes * 1000) + ["[DONE]"])
        service.behave = at_once(gzip.compress(events.encode()), "text/event-stream", "content-encoding: gzip")
        fixes = [fix("whole-stream", "export", ending="data: [DONE]", timeout_ms=60_000)]
        declare(project, service.url, BULK_ROUTES, fixes, limits=LIMITS)
        with serving(project) as shield:
            reply = shield.open().call("GET /export")
        assert (reply.status, reply.text == events, service.routes) == (200, True, ["GET /export"])

    @pytest.mark.parametrize(
        ("kind", "plain", "expected"),
        [
            ("application/json", '"abcdefghijkl"', '"abcdefghij [cut]"'),
            ("application/json", '"abc"', None),
            ("application/json", json.dumps("x" * 5000), None),
            ("text/event-stream", frames(["abc"]), None),
        ],
        ids=["edited", "left alone", "over the limit once unpacked", "a stream"],
    )
    def test_behind_a_timeout_a_body_stays_compressed_unless_edited(self, project, service, kind, plain, expected):
        packed = gzip.compress(plain.encode())
        service.behave = at_once(packed, kind, "content-encoding: gzip")
        fixes = [fix("cap-text", max_bytes=10), fix("timeout-retry", timeout_ms=60_000)]
        declare(project, service.url, BULK_ROUTES, fixes, limits=LIMITS)
        with serving(project) as shield, closing(shield.open().begin("GET /export")) as connection:
            response = connection.getresponse()
            got = response.headers["content-encoding"], response.read()
        assert got == ((None, expected.encode()) if expected else ("gzip", packed))

    def test_parallel_calls_do_not_share_a_fixs_limits(self, project, service):
        """Each call is refused once, so its body goes out twice. Nothing is answered until all have arrived."""
        calls, body = 30, json.dumps("x" * 1500).encode()
        together = threading.Barrier(calls, timeout=PATIENCE_S)

        def behave(call):
            is_first = len(service.received) <= calls
            together.wait()
            call.reply_exactly(429 if is_first else 200, [JSON], body)

        service.behave = behave
        limits = LIMITS | {"traffic_bytes": 10_000, "requests": 1}
        declare(project, service.url, BULK_ROUTES, [fix("idempotency", "pay")], limits=limits)
        with serving(project) as shield, ThreadPoolExecutor(calls) as pool:
            job = shield.open()
            replies = pool.map(lambda n: job.call("POST /payouts", {"to": n, "note": "x" * 1500}), range(calls))
            assert [reply.status for reply in replies] == [200] * calls, shield.stderr
        assert len(service.received) == 2 * calls

    @pytest.mark.parametrize("is_chunked", [False, True], ids=["with a length", "chunked"])
    @pytest.mark.parametrize("is_the_watchdogs", [False, True], ids=["a fix", "the watchdog's"])
    def test_a_guard_refuses_one_only_on_its_endpoints(self, project, service, is_the_watchdogs, is_chunked):
        fixes = [] if is_the_watchdogs else [fix("guard", "pay", allow="true")]
        declare(project, service.url, BULK_ROUTES, fixes, limits=LIMITS)
        body = b"x" * 2001
        with controlled(project) as shield:
            if is_the_watchdogs:
                assert control(shield, "PUT /control/guards/mine", GUARD).status == 200
            job = shield.open()
            assert self.post(job, "/payouts", body, is_chunked).refusal == (413, "too_large")
            assert self.post(job, "/uploads", body, is_chunked).status == 200
            assert self.post(job, "/payouts", body[:2000], is_chunked).status == 200
        assert [(request.path, len(request.body)) for request in service.received] == [
            ("/uploads", 2001),
            ("/payouts", 2000),
        ]

    def test_ground_answer_says_what_it_could_not_check(self, project, service):
        service.behave = lambda call: call.reply_exactly(200, [JSON], LARGE)
        declare(project, service.url, BULK_ROUTES, [fix("ground-answer", "read", claims=["/city"])], limits=LIMITS)
        with serving(project) as shield:
            job = shield.open()
            assert job.call("GET /export").status == 200
            closed = job.close(answer='{"city": "Oz"}')
        assert closed["answer"] == '{"city": "Oz"}'
        assert [act["what"] for act in closed["acts"]] == [
            "could not check 1 of the answer's claims, since a response went unread"
        ]
