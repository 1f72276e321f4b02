"""Who can reach shield, and what they can reach through it."""

import socket

import pytest

from support.shield import (
    LOOK,
    ORDER,
    PAGE,
    PROXIED_HOST,
    SEARCH,
    Call,
    Run,
    Service,
    eventually,
    fix,
    serving,
    shielded,
    write_target,
)


class TestAccess:
    def test_it_listens_on_loopback_by_default(self, project, shop):
        write_target(project, shop.url)
        with serving(project, listen=None) as shield:
            assert shield.banner == "Shield is listening on http://127.0.0.1:5318\n"
            # This would fail if shield held the port on every address.
            socket.create_server((PROXIED_HOST, shield.port)).close()
            second = shielded(project)
            assert second.returncode == 2 and "5318" in second.stderr

    @pytest.mark.parametrize("env", [{}, {"BULWARK_SHIELD_TOKEN": ""}])
    def test_an_address_beyond_loopback_needs_a_token(self, project, shop, env):
        write_target(project, shop.url)
        ran = shielded(project, "--listen", "0.0.0.0:0", env=env)
        assert (ran.returncode, ran.stdout) == (2, "") and "BULWARK_SHIELD_TOKEN" in ran.stderr

    def test_the_token_guards_the_runs(self, project, shop):
        token = "a-made-up-token-for-this-test"
        write_target(project, shop.url)
        with serving(project, env={"BULWARK_SHIELD_TOKEN": token}) as shield:
            right = {"authorization": f"Bearer {token}"}
            assert shield.ask("POST /runs", {"id": "a"}, right).status == 201
            for wrong in (None, "Bearer ", f"Bearer {token[:-1]}", f"Bearer {token}x", token):
                for route in ("POST /runs", "POST /runs/a/turns", "POST /runs/a/close"):
                    refused = shield.ask(route, {}, wrong and {"authorization": wrong})
                    assert refused.refusal == (401, "unauthorized"), (wrong, route)
            assert shield.health["runs"] == 1
            assert Run(shield, "a").call(LOOK, None, {"authorization": "Bearer the-shops-key"}).json == ORDER
            assert shield.ask("POST /runs/a/close", {}, right).status == 200
            assert token not in shield.stderr
        assert shop.received[0].headers["authorization"] == "Bearer the-shops-key"

    def test_a_browser_cannot_open_or_close_a_run(self, project, shop):
        write_target(project, shop.url)
        with serving(project) as shield:
            for route in ("POST /runs", f"POST /runs/{shield.open().id}/close"):
                assert shield.ask(route, {}, {"origin": "https://page.test"}).refusal == (403, "foreign_origin")
            assert shield.health["runs"] == 1

    def test_an_undeclared_host_is_never_reached(self, project, shop, stranger):
        write_target(project, shop.url)
        with serving(project, "--pass-unmatched") as shield, Service() as neighbour:
            run = shield.open()
            named = {"bulwark-run": run.id}
            assert shield.ask(f"GET {shop.url}/search", None, named).json == PAGE
            for route in (
                f"GET {stranger.url}/search",
                f"GET {neighbour.url}/search",
                f"CONNECT {stranger.address}",
                f"GET /services/{stranger.address}/search",
                f"GET /services/shop@{stranger.address}/search",
            ):
                assert shield.ask(route, None, named).refusal == (403, "undeclared"), route

            assert run.call(SEARCH, None, {"host": stranger.address}).json == PAGE
            shop.behave = lambda call: call.reply(307, {}, {"location": f"{stranger.url}/search"})
            redirect = run.call(SEARCH)
            assert (redirect.status, redirect.headers["location"]) == (307, f"{stranger.url}/search")
            assert stranger.received == neighbour.received == []
        assert [request.headers["host"] for request in shop.received] == [shop.address] * 3

    @pytest.mark.parametrize("flags", [[], ["--pass-unmatched"]])
    def test_dot_segments_cannot_lead_a_request_round_a_fix(self, project, shop, flags):
        write_target(project, shop.url, [fix("guard", "search", allow="false")])
        with serving(project, *flags) as shield:
            run = shield.open()
            for path in ("/orders/..", "/orders/%2e%2E", "/orders/../search", "/./search", "/orders/..\\search"):
                assert run.call(f"GET {path}").refusal == (400, "bad_request"), path
            assert run.call("GET /orders/o..1?next=../x").json == ORDER
        assert shop.routes == ["GET /orders/o..1?next=../x"]

    def test_stderr_tells_of_acts_and_refusals_and_holds_no_secret(self, project, shop):
        write_target(project, shop.url, [fix("loop-breaker", max_repeats=1)])
        shop.behave = Call.hang_up
        with serving(project) as shield:
            run, secrets = shield.open(task="planted"), ({"card": "planted"}, {"authorization": "planted"})
            with pytest.raises(ConnectionError):
                run.call("POST /refunds?key=planted", *secrets)
            assert run.call("POST /refunds?key=planted", *secrets).status == 508
            assert run.call("POST /admin?key=planted", *secrets).status == 403
            eventually(lambda: "loop-breaker" in shield.stderr and "/admin" in shield.stderr)
            assert "planted" not in shield.stderr
