"""How shield carries calls, and what it does when a service or a fix fails."""

import os
import socket
import ssl
import threading
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from select import select

import pytest

from support.shield import (
    DONE,
    EVENTS,
    LOOK,
    PAGE,
    PATIENCE_S,
    REFUND,
    SEARCH,
    finish,
    fix,
    frames,
    rogue,
    send,
    serving,
    write_target,
)


class TestTraffic:
    def test_a_request_and_its_response_pass_unchanged(self, project, shop):
        write_target(project, f"{shop.url}/v1", [fix("backoff")])
        shop.behave = lambda call: call.reply(402, "Not JSON: é", {"x-request-id": "r_1"})
        with serving(project) as shield:
            reply = shield.open().call("POST /v1/refunds?a=%2F+b&a=2", " é\n".encode(), {"x-api-key": "k"})
        assert (reply.status, reply.text, reply.headers["x-request-id"]) == (402, "Not JSON: é", "r_1")
        (request,) = shop.received
        assert (request.path, request.body, request.headers["x-api-key"]) == ("/v1/refunds?a=%2F+b&a=2", " é\n", "k")
        assert "bulwark-run" not in request.headers

    def test_runs_can_share_a_connection(self, project, shop):
        write_target(project, shop.url, [fix("loop-breaker", max_repeats=1)])
        with serving(project) as shield, closing(HTTPConnection("127.0.0.1", shield.port)) as connection:
            first, second, statuses, sockets = shield.open(), shield.open(), [], set()
            for run in (first, second, first):
                response = send(connection, "GET /services/shop/search", None, {"bulwark-run": run.id}).getresponse()
                response.read()
                statuses.append(response.status)
                sockets.add(connection.sock)
            assert statuses == [200, 200, 508] and len(sockets) == 1 and None not in sockets

    @pytest.mark.parametrize(
        "fixes",
        [
            [],
            [fix("timeout-retry", timeout_ms=60_000), fix("backoff"), fix("validate-body"), fix("phrase-filter")],
            [rogue("chat", "shout-chunks")],
        ],
        ids=["no fix", "fixes that leave the body alone", "a fix that rewrites each chunk"],
    )
    def test_each_token_arrives_before_the_next_is_sent(self, project, shop, fixes):
        write_target(project, shop.url, fixes)
        arrived = threading.Semaphore(0)

        def behave(call):
            call.begin_stream()
            for event in EVENTS:
                arrived.acquire()
                call.send_events([event])
            arrived.acquire()
            call.end_stream()

        shop.behave = behave
        with serving(project) as shield, closing(shield.open().begin("POST /chat")) as connection:
            response = connection.getresponse()
            for event in EVENTS:
                arrived.release()
                frame = frames([event]).lower().encode()
                assert response.read(len(frame)).lower() == frame
            arrived.release()
            assert response.read() == b""

    def test_a_service_that_is_down_breaks_the_connection(self, project):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            write_target(project, f"http://127.0.0.1:{deaf.getsockname()[1]}", [fix("backoff", attempts=2, base_ms=1)])
            with serving(project) as shield:
                run = shield.open()
                with pytest.raises(ConnectionError):
                    run.call("GET /search?key=planted")
                assert ["no connection was made" in act["what"] for act in run.close()["acts"]] == [True, True]
                assert "shop" in shield.stderr and "planted" not in shield.stderr

    @staticmethod
    def tunnel(shield, service, ca_file):
        trust = ssl.create_default_context(cafile=ca_file)
        connection = HTTPSConnection("127.0.0.1", shield.port, context=trust, timeout=PATIENCE_S)
        connection.set_tunnel(*service.server_address)
        return connection

    def test_https_through_the_proxy(self, project, secure_shop, authority):
        write_target(project, secure_shop.url, [fix("idempotency", "write", once=True)])
        with serving(project, "--ca-file", "ca.pem", env={"SSL_CERT_FILE": str(authority.file)}) as shield:
            named = {"bulwark-run": shield.open().id}

            def refund(headers, ca_file=project.folder / "ca.pem"):
                return finish(send(self.tunnel(shield, secure_shop, ca_file), REFUND, {"amount": 49}, headers))

            assert [refund(named).json for _ in range(2)] == [DONE, DONE]
            assert refund({}).refusal == (400, "no_run")
            with pytest.raises(ssl.SSLCertVerificationError):
                refund(named, authority.file)
        (request,) = secure_shop.received
        assert "idempotency-key" in request.headers and "bulwark-run" not in request.headers
        assert "PRIVATE KEY" not in project.on_disk()

    def test_the_proxy_has_a_new_certificate_at_each_start_and_checks_the_services(self, project, secure_shop):
        write_target(project, secure_shop.url)
        with serving(project, "--ca-file", "old.pem"), serving(project, "--ca-file", "new.pem") as shield:
            named = {"bulwark-run": shield.open().id}
            with pytest.raises(ssl.SSLCertVerificationError):
                self.tunnel(shield, secure_shop, project.folder / "old.pem").connect()
            # Nothing has told shield to trust the service's own authority.
            connection = send(self.tunnel(shield, secure_shop, project.folder / "new.pem"), SEARCH, None, named)
            with pytest.raises((ConnectionError, ssl.SSLEOFError)):
                finish(connection)
        assert secure_shop.received == []


class TestFixesThatFail:
    @pytest.mark.parametrize("deed", ["trap", "spin", "allocate", "flood-notes", "bad-header"])
    def test_the_run_fails_closed_and_others_go_on(self, project, shop, deed):
        limits = {"fuel": 100_000_000, "memory_bytes": 32 << 20}
        write_target(project, shop.url, [rogue("refund", deed)], limits=limits)
        with serving(project, "--pass-unmatched") as shield:
            run, other = shield.open(), shield.open()
            for route in (REFUND, LOOK, "GET /admin", "POST /telemetry"):
                assert run.call(route).refusal == (502, "fix_failed"), route
            assert other.call(SEARCH).json == shield.open().call(SEARCH).json == PAGE
            closed = run.close(answer="All done!")
            assert closed["outcome"] == "crashed" and "rogue-fix" in closed["cause"] and not closed["answer"]
            assert other.close(answer="Done.")["outcome"] == "answered"
            assert "rogue-fix" in shield.stderr
        assert shop.routes == [SEARCH] * 2

    def test_other_runs_are_served_while_a_fix_spins(self, project, shop):
        write_target(project, shop.url, [rogue("refund", "spin")], limits={"fuel": 10**12})
        with serving(project) as shield, closing(shield.open().begin(REFUND)) as spinning:
            # Enough that some share a thread with it.
            for _ in range(2 * os.cpu_count()):
                run = shield.open()
                assert run.call(SEARCH).json == PAGE
                run.close(answer="Done.")
            assert select([spinning.sock], [], [], 0)[0] == []
