"""What the page says when its server stops or its connection drops."""

import contextlib
import select
import socket
import threading

import pytest
from playwright.sync_api import expect

from support.browser import (
    assert_fits,
    button,
    heading,
    link,
    skip_to_next_poll,
)
from support.dashboard import (
    ENDLESS,
    PATIENCE_SECONDS,
    copy_bench,
    serving,
)
from support.model_servers import scripted
from support.watch import attacked, once


class Relay:
    """Passes connections on loopback to a dashboard, and holds back an event stream from the text `stop_at` on."""

    def __init__(self, upstream, stop_at):
        self.upstream, self.stop_at, self.stream = upstream, stop_at, None
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def drop(self, stop_at=None):
        """Cuts the event stream, and sets where the next one stops."""
        self.stop_at = stop_at
        self.stream.shutdown(socket.SHUT_RDWR)

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.serve, args=[client], daemon=True).start()

    def serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self.upstream) as server:
            stop_at, sources = None, [client, server]
            while True:
                source = select.select(sources, [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    if b"/events " in data:
                        self.stream, stop_at = client, self.stop_at
                    server.sendall(data)
                elif stop_at and stop_at in data:
                    client.sendall(data[: data.index(stop_at)])
                    sources.remove(server)
                else:
                    client.sendall(data)


def test_a_reconnection_loses_and_doubles_no_cell_and_no_ruling(page, project):
    copy_bench(project.folder)
    may_answer = threading.Event()
    useless = {"summary": "wait longer", "fixes": [{"use": "backoff", "on": "lookup", "with": {"attempts": 2}}]}
    sound = {"summary": "send a key", "fixes": [{"use": "idempotency", "on": "refund", "with": {"resend": False}}]}

    def reconnect(stop_at=None):
        relay.drop(stop_at)
        expect(heading(page, "The connection is lost")).to_be_visible()
        expect(heading(page, "The connection is lost")).to_have_count(0)

    # The model holds its second answer back, so that the run stays under way while the page is checked.
    with (
        scripted(useless, lambda _: may_answer.wait(PATIENCE_SECONDS) and sound) as (variables, _),
        serving(project.folder, env=variables) as served,
        contextlib.closing(Relay(served.address, stop_at=b'"cells":"f')) as relay,
    ):
        try:
            run = served.start(target="bench", command="fix", fixer="model", trials=300, slo=0.5)["id"]
            page.goto(f"{relay.url}/#/runs/{run}")
            tallies, rulings = page.locator(".tally"), page.locator(".rulings .ruling-title strong")
            expect(tallies).to_have_text(["300 of 300 passed", "0 of 300 passed · 300 not run yet"])

            # The scorecard would correct the tallies, so it is held back until the cells alone have made them.
            reconnect(stop_at=b'"scorecard"')
            expect(tallies).to_have_text(["300 of 300 passed", "300 of 300 failed"])
            expect(page.locator(".figures")).to_have_count(0)
            reconnect()
            expect(rulings).to_have_text(["model: wait longer"])
            expect(page.locator(".activity")).to_contain_text("asking")

            # The second ruling comes after anything that was sent twice. The end is held back, as it redraws the page.
            reconnect(stop_at=b'"type":"ended"')
            may_answer.set()
            expect(rulings).to_have_text(["model: wait longer", "model: send a key"])
            expect(button(page, "Cancel")).to_be_visible()
            assert_fits(page)
            relay.drop()
        finally:
            may_answer.set()
        expect(heading(page, "Proven")).to_be_visible()


def test_a_run_whose_server_is_killed_is_interrupted(page, project):
    copy_bench(project.folder)
    with serving(project.folder) as first:
        run = first.start(target="bench", trials=ENDLESS)["id"]
        page.goto(f"{first.url}/#/runs/{run}")
        expect(page.locator(".tally")).to_be_visible()
        first.process.kill()
    expect(heading(page, "The connection is lost")).to_be_visible()
    expect(page.get_by_text("Running", exact=True)).to_have_count(0)

    with serving(project.folder, port=first.address[1]):
        expect(heading(page, "Interrupted")).to_be_visible()
        assert_fits(page)
        link(page, "Runs").first.click()
        page.reload()
        expect(page.locator(".row .badge")).to_have_text("Interrupted")
        assert_fits(page)
        page.locator(".row").click()
        expect(heading(page, "Interrupted")).to_be_visible()
        expect(button(page, "Cancel")).to_have_count(0)


@pytest.mark.parametrize("address", ["runs", "cases", "cases/1"])
def test_an_open_list_says_that_it_is_stale_until_the_server_is_back(page, project, address):
    copy_bench(project.folder)
    project.run("chaos --trials 1", 1) if address == "runs" else once(project, attacked())
    content = page.locator(".row, .states")
    page.clock.install()
    with serving(project.folder) as first:
        page.goto(f"{first.url}/#/{address}")
        expect(content).to_be_visible()
        expect(heading(page, "This page is stale")).to_have_count(0)
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    skip_to_next_poll(page)
    expect(heading(page, "This page is stale")).to_be_in_viewport()
    expect(content).to_be_visible()
    assert_fits(page)
    with serving(project.folder, port=first.address[1]):
        skip_to_next_poll(page)
        expect(heading(page, "This page is stale")).to_have_count(0)
