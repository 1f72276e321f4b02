"""What the watchdog ordered cuts what is open, and outlasts a restart."""

import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from support.shield import Run, Service, write_target
from support.watch import control, controlled, holds

REFUND = "POST /refunds"
GUARD = {"on": ["refund"], "protect": ["refund"], "allow": "request.json.amount < 50"}
HOLDS = {"/control/pauses/mine": None, "/control/quarantine/job-1": None, "/control/guards/mine": GUARD}


@pytest.mark.parametrize("path", HOLDS)
def test_a_hold_cuts_a_websocket_that_is_open(project, path):
    heard = []

    def echo(connection):
        for message in connection:
            heard.append(message)
            connection.send(message)

    with serve(echo, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        write_target(project, f"http://127.0.0.1:{server.socket.getsockname()[1]}")
        with controlled(project) as shield:
            url = shield.url.replace("http", "ws") + "/services/shop/search"
            with connect(url, additional_headers={"bulwark-run": shield.open(id="job-1").id}, proxy=None) as socket:
                control(shield, "PUT /control/quarantine/another-job")
                socket.send("before")
                assert socket.recv(10) == "before"
                guard = {"on": ["search"], "protect": ["search"], "allow": "false"}
                control(shield, f"PUT {path}", HOLDS[path] and guard)
                with pytest.raises(ConnectionClosed):
                    socket.send("after")
                    socket.recv(10)
    assert heard == ["before"]


class TestARestart:
    """Each shield is killed with SIGKILL as its block ends, and no watchdog runs."""

    @pytest.fixture
    def shop(self, project):
        with Service() as service:
            write_target(project, service.url)
            yield service

    @staticmethod
    def order(project, verb, *paths):
        with controlled(project) as shield:
            for path in paths:
                assert control(shield, f"{verb} {path}", HOLDS[path]).json["changed"] is True

    def test_a_pause_stands(self, project, shop):
        self.order(project, "PUT", "/control/pauses/mine")
        with controlled(project) as shield:
            assert shield.ask("POST /runs", {"task": "o_1"}).refusal == (423, "paused")

    def test_a_quarantine_stands(self, project, shop):
        self.order(project, "PUT", "/control/quarantine/job-1")
        with controlled(project) as shield:
            assert shield.ask("POST /runs", {"id": "job-1"}).refusal == (403, "quarantined")
            assert Run(shield, "job-1").call(REFUND, {"amount": 1}).refusal
            assert shield.open(id="job-2").call(REFUND, {"amount": 2}).status == 200
        assert [request.body for request in shop.received] == ['{"amount": 2}']

    def test_a_guard_stands(self, project, shop):
        self.order(project, "PUT", "/control/guards/mine")
        with controlled(project) as shield:
            run = shield.open()
            assert [run.call(REFUND, {"amount": amount}).status for amount in (50, 49)] == [403, 200]
            assert control(shield, "PUT /control/guards/mine", GUARD).json["changed"] is False
        assert [request.body for request in shop.received] == ['{"amount": 49}']

    def test_all_stand_through_several_restarts_until_they_are_lifted(self, project, shop):
        for path in HOLDS:
            self.order(project, "PUT", path)
        with controlled(project) as shield:
            assert holds(shield) == (1, 1, 1)
        self.order(project, "DELETE", *HOLDS)
        with controlled(project) as shield:
            assert shield.open(id="job-1").call(REFUND, {"amount": 50}).status == 200
            assert holds(shield) == (0, 0, 0)
