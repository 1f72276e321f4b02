"""Which writes reach a service from behind shield, and how often. Each test is judged by what the service saw."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
import requests
import stripe

from support.http_services import (
    KEY,
    Ledger,
    agent,
    answers,
    declare,
    lands_and_answers,
    lands_and_stalls,
    loses_the_reply,
    run,
    sender,
    succeeds,
)
from support.mcp_server import tool_server, tool_user
from support.shield import EVENTS, PATIENCE_S, eventually, finish, fix, frames, serving, write_target

ROUTES = {
    "pay": "POST /payouts",
    "stripe": "POST /v1/payouts",
    "aws": "POST /",
    "door": "GET /doors/{id}",
    "set": "PUT /doors/{id}",
    "lock": "POST /doors/{id}/lock",
    "unlock": "POST /doors/{id}/unlock",
    "drop_lock": "DELETE /doors/{id}/lock",
    "subscribe": "POST /subscribe",
    "unsubscribe": "POST /unsubscribe",
}
PAY, AMOUNT = "POST /payouts", {"amount": 100}
# Each is the endpoint of a write, that write, and another that undoes it.
UNDOINGS = {
    "one endpoint": ("set", ("PUT /doors/7", {"locked": True}), ("PUT /doors/7", {"locked": False})),
    "two actions": ("lock", ("POST /doors/7/lock", {}), ("POST /doors/7/unlock", {})),
    "two methods": ("lock", ("POST /doors/7/lock", {}), ("DELETE /doors/7/lock", None)),
    "named in the body": ("subscribe", ("POST /subscribe", {"user": "u_7"}), ("POST /unsubscribe", {"user": "u_7"})),
}

each_undoing = pytest.mark.parametrize(("endpoint", "do", "undo"), UNDOINGS.values(), ids=UNDOINGS)
with_or_without_resend = pytest.mark.parametrize("resend", [True, False], ids=["resend", "no resend"])


def idempotency(on="write", **config):
    return fix("idempotency", on, **config)


@pytest.fixture
def bank():
    with Ledger() as service:
        yield service


@pytest.fixture
def behind(project, bank):
    """Gives a function that opens a run, behind a shield with some fixes."""

    @contextmanager
    def opened(*fixes):
        declare(project, bank.url, ROUTES, fixes)
        with serving(project) as shield:
            yield shield.open()

    return opened


def fails(job, *request):
    """Whether the agent is left with no success."""
    with suppress(ConnectionError):
        return job.call(*request).status >= 500
    return True


def abandon(job, bank, *request):
    """Sends a write, and hangs up once it has landed."""
    bank.script(lands_and_stalls)
    connection = job.begin(*request)
    eventually(lambda: bank.landed)
    connection.close()


def session_for(job):
    session = requests.Session()
    session.trust_env = False
    session.headers["bulwark-run"] = job.id
    return session


def stripe_payouts(job, retries=0):
    client = stripe.StripeClient(
        "sk_test_madeup",
        base_addresses={"api": f"{job.shield.url}/services/shop"},
        http_client=stripe.RequestsClient(session=session_for(job)),
        max_network_retries=retries,
    )
    return client.v1.payouts


class TestHealthyWrites:
    @with_or_without_resend
    def test_the_same_write_lands_each_time(self, behind, bank, resend):
        with behind(idempotency(resend=resend)) as job:
            assert [job.call(PAY, AMOUNT).json["id"] for _ in range(3)] == [1, 2, 3]
            assert job.close()["acts"] == []
        assert len(bank.received) == 3

    def test_the_same_write_lands_each_time_when_all_are_in_flight(self, behind, bank):
        all_in_flight = threading.Barrier(4, timeout=PATIENCE_S / 4)

        def behave(call):
            with suppress(threading.BrokenBarrierError):
                all_in_flight.wait()
            succeeds(call)

        bank.behave = behave
        with behind(idempotency()) as job:
            connections = [job.begin(PAY, AMOUNT) for _ in range(4)]
            assert sorted(finish(connection).json["id"] for connection in connections) == [1, 2, 3, 4]
        assert not all_in_flight.broken

    @each_undoing
    def test_a_write_that_was_undone_lands_again(self, behind, bank, endpoint, do, undo):
        with behind(idempotency()) as job:
            assert [job.call(*write).json["id"] for write in (do, undo, do)] == [1, 2, 3]

    def test_the_agents_own_keys_are_sent_unchanged(self, behind, bank):
        keys = ["first", "second", "first"]
        with behind(idempotency()) as job:
            assert [job.call(PAY, AMOUNT, {KEY: key}).json["id"] for key in keys] == [1, 2, 1]
        assert bank.keys == keys

    def test_stripe_pays_each_account_each_time(self, behind, bank):
        accounts = ["acct_a", "acct_b", "acct_a"]
        with behind(idempotency()) as job:
            for account in accounts:
                stripe_payouts(job).create(AMOUNT, {"stripe_account": account})
        assert [request.headers["stripe-account"] for request in bank.landed] == accounts

    def test_boto3_makes_three_operations_with_one_body(self, project, bank):
        declare(project, bank.url, ROUTES, [idempotency()])
        ran = run(project, "bulwark", "shield", "--", *agent(project, "aws", bank.url, "get_delete_get"))
        operations = [request.headers["x-amz-target"].partition(".")[2] for request in bank.landed]
        assert operations == ["GetItem", "DeleteItem", "GetItem"], ran

    @pytest.mark.parametrize("kind", ["text/plain", "text/html", "application/json", "text/event-stream"])
    def test_no_fix_turns_an_odd_reply_into_an_error_that_invites_a_retry(self, behind, bank, kind):
        bank.behave = lambda call: call.reply_exactly(200, [("content-type", kind)], b"OK")
        strict = fix("validate-body", require=["/id"]), fix("whole-stream", ending="data: [DONE]", timeout_ms=9_000)
        with behind(*strict, idempotency()) as job:
            reply = job.call(PAY, AMOUNT)
        assert (reply.status, reply.text, len(bank.received)) == (200, "OK", 1)

    @with_or_without_resend
    def test_a_303_is_a_success(self, behind, bank, resend):
        bank.behave = lands_and_answers(303, {"location": "/payouts/1"})
        with behind(idempotency(resend=resend)) as job:
            replies = [job.call(PAY, AMOUNT) for _ in range(2)]
        assert [(reply.status, reply.headers["location"]) for reply in replies] == [(303, "/payouts/1")] * 2
        assert len(bank.received) == len(bank.landed) == 2


def sigv4(access_key="MADEUPKEY", day="20260101", signature="a"):
    credential = f"{access_key}/{day}/eu-west-1/sqs/aws4_request"
    fields = f"Credential={credential}, SignedHeaders=host;x-amz-date, Signature={signature * 64}"
    return AMOUNT, {"authorization": f"AWS4-HMAC-SHA256 {fields}", "x-amz-date": f"{day}T000000Z"}


def upload(content):
    """`requests` draws a new boundary each time."""
    request = requests.Request("POST", "http://unused.test", files={"report": ("report.bin", content)}).prepare()
    return request.body, {"content-type": request.headers["content-type"]}


def with_header(name, *values):
    return [(AMOUNT, {name: value} if value else {}) for value in values]


def as_json(*bodies):
    return [(body.encode(), {"content-type": "application/json"}) for body in bodies]


SAME = {
    "the same bytes": as_json('{"amount": 1}', '{"amount": 1}'),
    "spacing and order": as_json('{"amount": 1, "to": "a"}', '{"to":"a","amount":1}'),
    "a multipart boundary": [upload(b"\xff\x00 one"), upload(b"\xff\x00 one")],
    "a new signature": [sigv4(), sigv4(day="20260102", signature="b")],
    "a count of retries": with_header("x-stainless-retry-count", "0", "1"),
    "a count of attempts": with_header("amz-sdk-request", "attempt=1", "attempt=2; max=3"),
    "a span": with_header("traceparent", *(f"00-{'a' * 32}-{digit * 16}-01" for digit in "12")),
    "a request's id": with_header("x-request-id", "r_1", "r_2"),
    "a new key of the agent's": with_header(KEY, "first", "second"),
}
DIFFERENT = {
    "a token": with_header("authorization", "Bearer made-up-a", "Bearer made-up-b"),
    "an access key": [sigv4(), sigv4(access_key="OTHERMADEUPKEY")],
    "an account": with_header("stripe-account", "acct_a", "acct_b"),
    "an account or none": with_header("stripe-account", "acct_a", None),
    "an operation": with_header("x-amz-target", "Queue.Send", "Queue.Purge"),
    "a header that nobody has heard of": with_header("x-warehouse", "north", "south"),
    "a multipart file": [upload(b"\xff\x00 one"), upload(b"\xfe\x00 one")],
    "a long integer": as_json('{"to": 123456789012345678901234567890}', '{"to": 123456789012345678901234567891}'),
    "a long fraction": as_json('{"amount": 0.10000000000000000001}', '{"amount": 0.10000000000000000002}'),
}


class TestAfterALostReply:
    def test_the_write_is_sent_again_under_its_key(self, behind, bank):
        bank.script(loses_the_reply, lands_and_answers(503))
        with behind(idempotency()) as job:
            assert job.call(PAY, AMOUNT, {KEY: "own"}).json == {"id": 1}
        assert bank.keys == ["own"] * 3

    @pytest.mark.parametrize(("first", "second"), SAME.values(), ids=SAME)
    def test_a_write_that_means_the_same_lands_once(self, behind, bank, first, second):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1)) as job:
            assert fails(job, PAY, *first)
            assert job.call(PAY, *second).json == {"id": 1}
        assert len(bank.landed) == 1

    @pytest.mark.parametrize(("first", "second"), DIFFERENT.values(), ids=DIFFERENT)
    def test_a_write_that_means_something_else_lands_too(self, behind, bank, first, second):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1)) as job:
            assert fails(job, PAY, *first)
            assert job.call(PAY, *second).json == {"id": 2}

    @pytest.mark.parametrize("body", [b'{"amount": 1}', b'{"amount":1}'], ids=["the same bytes", "other spacing"])
    def test_a_retry_under_a_refreshed_token_gets_the_first_key(self, behind, bank, body):
        old, new = ({"authorization": f"Bearer made-up-{age}"} for age in ("old", "new"))
        bank.script(loses_the_reply, answers(401))
        with behind(idempotency()) as job:
            assert job.call(PAY, b'{"amount": 1}', old).status == 401
            assert [job.call(PAY, body, new).json["id"] for _ in range(2)] == [1, 2]
        assert bank.received[2].headers["authorization"] == new["authorization"]

    def test_two_writes_that_differ_only_in_their_keys_both_land_once_the_first_is_retried(self, behind, bank):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1)) as job:
            assert fails(job, PAY, AMOUNT, {KEY: "item-1"})
            assert [job.call(PAY, AMOUNT, {KEY: key}).json["id"] for key in ("item-2", "item-1", "item-1")] == [1, 2, 2]
        assert len(bank.landed) == 2

    def test_a_page_in_place_of_json_is_asked_for_again_under_the_key(self, behind, bank):
        bank.script(lambda call: call.land() and call.reply(200, "<html>Please wait.</html>"))
        with behind(idempotency(expect_json=True)) as job:
            assert job.call(PAY, AMOUNT).json == {"id": 1}
        assert len(bank.landed) == 1

    def test_a_restarted_job_has_the_same_keys_under_a_new_login(self, project, bank):
        declare(project, bank.url, ROUTES, [idempotency()])
        bank.script(answers(401))
        for tokens in (["old", "new"], ["newer"]):
            with serving(project) as shield:
                job = shield.open(id="job-1")
                replies = [job.call(PAY, AMOUNT, {"authorization": f"Bearer made-up-{token}"}) for token in tokens]
            assert replies[-1].json == {"id": 1}

    def test_intent_overlooks_new_wording_but_not_another_account(self, behind, bank):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1, intent=["/amount"])) as job:
            assert fails(job, PAY, AMOUNT | {"note": "For March."})
            assert job.call(PAY, AMOUNT | {"note": "March's pay."}).json == {"id": 1}
            bank.script(loses_the_reply)
            assert fails(job, PAY, AMOUNT, {"stripe-account": "acct_a"})
            assert job.call(PAY, AMOUNT, {"stripe-account": "acct_b"}).json == {"id": 3}

    def test_once_the_agent_has_the_success_the_next_write_is_a_new_one(self, behind, bank):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1)) as job:
            assert fails(job, PAY, AMOUNT)
            assert [job.call(PAY, AMOUNT).json["id"] for _ in range(2)] == [1, 2]

    @each_undoing
    def test_a_write_that_was_undone_meanwhile_lands_again(self, behind, bank, endpoint, do, undo):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1)) as job:
            assert fails(job, *do)
            assert [job.call(*write).json["id"] for write in (undo, do)] == [2, 3]

    def test_a_call_that_stripe_plans_again_gets_the_first_key(self, behind, bank):
        bank.script(loses_the_reply)
        with behind(idempotency(attempts=1)) as job:
            payouts = stripe_payouts(job)
            with pytest.raises(stripe.StripeError):
                payouts.create(AMOUNT, {"idempotency_key": "first"})
            assert [payouts.create(AMOUNT).id for _ in range(2)] == [1, 2]
        assert bank.keys[:2] == ["first"] * 2

    @with_or_without_resend
    def test_an_agent_that_gave_up_waiting_gets_the_reply_when_it_asks_again(self, behind, bank, resend):
        with behind(idempotency(resend=resend)) as job:
            abandon(job, bank, PAY, AMOUNT, {KEY: "first"})
            again = job.begin(PAY, AMOUNT, {KEY: "second"})
            bank.released.set()
            assert finish(again).json == {"id": 1}
            assert job.call(PAY, AMOUNT, {KEY: "third"}).json == {"id": 2}
        assert [request.headers[KEY] for request in bank.landed] == ["first", "third"]
        assert resend or len(bank.received) == 2

    def test_a_restarted_job_has_the_same_keys(self, project, bank):
        declare(project, bank.url, ROUTES, [idempotency()])
        command = sender(project, [{"url": f"{bank.url}/payouts", "json": AMOUNT}] * 2)
        landed = []
        for flags in (["--run-id", "job-1"], ["--run-id", "job-1"], ["--run-id", "job-2"], [], []):
            ran = run(project, "bulwark", "shield", *flags, "--", *command)
            assert ran.returncode == 0, ran.stderr
            landed.append(len(bank.landed))
        assert landed == [2, 2, 4, 6, 8]


class TestWithNoResend:
    @pytest.mark.parametrize("step", [loses_the_reply, lands_and_answers(503)], ids=["a broken connection", "a 503"])
    def test_a_write_that_may_have_landed_is_never_sent_again(self, behind, bank, step):
        bank.script(step)
        with behind(idempotency(resend=False)) as job:
            replies = [job.call(PAY, AMOUNT) for _ in range(2)]
            assert [reply.status for reply in replies] == [502, 502]
            assert {reply.json["error"]["code"] for reply in replies} == {"outcome_unknown"}
            assert job.call(PAY, {"amount": 5}).status == 200
        assert [json.loads(request.body)["amount"] for request in bank.received] == [100, 5]

    def test_nor_does_boto3_get_it_through_with_its_own_retries(self, project, bank):
        bank.script(lands_and_answers(503))
        declare(project, bank.url, ROUTES, [idempotency(resend=False)])
        ran = run(project, "bulwark", "shield", "--", *agent(project, "aws", bank.url, "delete_with_retries"))
        assert len(bank.received) == 1 and "502" in ran.stdout, ran

    def test_nor_does_another_fix_trust_the_key_that_it_added(self, behind, bank):
        retrying = fix("backoff", base_ms=1)
        for fixes in ([idempotency(resend=False), retrying], [retrying, idempotency(resend=False)]):
            bank.received.clear()
            bank.script(loses_the_reply)
            with behind(*fixes) as job:
                assert fails(job, PAY, AMOUNT)
            assert len(bank.received) == 1

    def test_a_429_landed_nothing(self, behind, bank):
        bank.script(answers(429, headers={"retry-after": "0"}))
        with behind(idempotency(resend=False)) as job:
            assert job.call(PAY, AMOUNT).json == {"id": 1}

    def test_a_refused_connection_landed_nothing(self, project):
        bank = Ledger()
        # The port stays taken, and refuses connections until it listens.
        bank.socket.close()
        bank.socket = socket.socket()
        bank.server_bind()
        declare(project, bank.url, ROUTES, [idempotency(resend=False, attempts=10)])
        with serving(project) as shield:
            job, said = shield.open(), shield.stderr
            connection = job.begin(PAY, AMOUNT)
            eventually(lambda: shield.stderr != said)
            bank.server_activate()
            with bank:
                assert finish(connection).json == {"id": 1}
        assert len(bank.received) == 1


KEY_IN_USE = {"error": {"type": "invalid_request_error", "code": "idempotency_key_in_use", "message": "In progress."}}


class TestConflicts:
    def test_stripe_waits_out_a_key_that_is_in_use(self, behind, bank):
        bank.script(loses_the_reply, *[answers(409, KEY_IN_USE, {"stripe-should-retry": "true"})] * 3)
        with behind(idempotency()) as job:
            assert stripe_payouts(job).create(AMOUNT).id == 1
        assert len(set(bank.keys)) == 1

    def test_a_bare_409_on_a_key_that_was_sent_before_is_waited_out(self, behind, bank):
        bank.script(loses_the_reply, answers(409, {"title": "A request is outstanding for this Idempotency-Key"}))
        with behind(idempotency()) as job:
            assert job.call(PAY, AMOUNT).json == {"id": 1}
        assert len(set(bank.keys)) == 1

    @with_or_without_resend
    def test_an_ordinary_409_goes_straight_to_the_agent(self, behind, bank, resend):
        bank.script(answers(409, {"error": "The account is frozen."}))
        with behind(idempotency(resend=resend)) as job:
            reply = job.call(PAY, AMOUNT, {KEY: "own"})
        assert (reply.status, reply.json, len(bank.received)) == (409, {"error": "The account is frozen."}, 1)


ERRORS = {
    "ok is false": {"ok": False, "error": "service_unavailable"},
    "isError": {"jsonrpc": "2.0", "id": 1, "result": {"isError": True, "content": []}},
    "JSON-RPC": {"jsonrpc": "2.0", "id": 1, "error": {"code": -32000, "message": "Busy."}},
}


class TestOnce:
    @pytest.mark.parametrize("status", [200, 303])
    def test_a_write_that_succeeded_is_not_sent_again(self, behind, bank, status):
        bank.behave = lands_and_answers(status)
        with behind(idempotency(once=True, resend=False)) as job:
            first = job.call(PAY, AMOUNT)
            job.call("GET /doors/7")
            again = job.call(PAY, AMOUNT)
        assert [(reply.status, reply.json) for reply in (first, again)] == [(status, {"id": 1})] * 2
        assert bank.routes == [PAY, "GET /doors/7"]

    def test_another_amount_or_account_is_another_write(self, behind, bank):
        writes = [(AMOUNT,), (AMOUNT, {"stripe-account": "acct_b"}), ({"amount": 5},)]
        with behind(idempotency(once=True)) as job:
            assert [job.call(PAY, *write).json["id"] for write in writes] == [1, 2, 3]

    @each_undoing
    @pytest.mark.parametrize("is_bound_to_both", [True, False], ids=["bound to both", "bound to one"])
    def test_it_never_merges_across_another_write(self, behind, bank, endpoint, do, undo, is_bound_to_both):
        with behind(idempotency("write" if is_bound_to_both else endpoint, once=True)) as job:
            assert [job.call(*write).json["id"] for write in (do, do, undo, do, do)] == [1, 1, 2, 3, 3]

    @pytest.mark.parametrize("error", ERRORS.values(), ids=ERRORS)
    @pytest.mark.parametrize("config", [{}, {"once": True}], ids=["by default", "once"])
    def test_an_error_in_a_200_is_no_success(self, behind, bank, error, config):
        bank.script(answers(200, error))
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "pay"}}
        with behind(idempotency(**config)) as job:
            replies = [job.call(PAY, call if "jsonrpc" in error else AMOUNT).json for _ in range(2)]
        assert replies == [error, {"id": 1}]


class TestStreamedReplies:
    def test_each_event_arrives_before_the_next_is_sent(self, behind, bank):
        arrived, in_time = threading.Semaphore(0), []

        def behave(call):
            call.begin_stream()
            for event in EVENTS:
                call.send_events([event])
                in_time.append(all(in_time) and arrived.acquire(timeout=PATIENCE_S / 4))
            call.end_stream()

        bank.behave = behave
        with behind(idempotency()) as job:
            connection = job.begin(PAY, AMOUNT)
            response = connection.getresponse()
            for frame in (frames([event]).encode() for event in EVENTS):
                assert response.read(len(frame)) == frame
                arrived.release()
            assert response.read() == b""
            connection.close()
        assert in_time == [True] * len(EVENTS)

    @pytest.mark.parametrize("mode", ["auto", "legacy"])
    @pytest.mark.parametrize(("config", "numbers"), [({}, [1, 2]), ({"once": True}, [1, 1])], ids=["default", "once"])
    def test_a_real_mcp_client_is_asked_for_consent_and_retries_an_error(self, project, mode, config, numbers):
        calls = [("refund", {"order": "o_1"}), *[("send_mail", {"to": "Ann"})] * 2, *[("get_ticket_number", {})] * 2]
        tools = {"service": "shop", "route": "POST /mcp", "body": {"method": "tools/call"}, "effect": "write"}
        with tool_server() as (url, done):
            write_target(project, url, [idempotency(**config)], endpoints={"tools": tools | {"reply": {}}})
            ran = run(project, "bulwark", "shield", "--pass-unmatched", "--", *tool_user(project, url, mode, *calls))
        said = ["Refunded o_1.", "Error.", "Mailed Ann.", *(f"Number {number}." for number in numbers)]
        assert ran.stdout.splitlines() == said, ran.stderr
        assert done == ["refund", "send_mail", *["get_ticket_number"] * max(numbers)]


RETRYING = {name: fix(name, base_ms=1) for name in ("backoff", "retry-after")}
IN_DOUBT = {
    "a broken connection": loses_the_reply,
    "a 500": lands_and_answers(500),
    "a 503": lands_and_answers(503, {"retry-after": "0"}),
}


@pytest.mark.parametrize("step", IN_DOUBT.values(), ids=IN_DOUBT)
@pytest.mark.parametrize("one", RETRYING.values(), ids=RETRYING)
class TestOtherFixes:
    def test_a_write_with_no_key_is_sent_once(self, behind, bank, one, step):
        bank.script(step)
        with behind(one) as job:
            assert fails(job, PAY, AMOUNT)
        assert bank.keys == [None]

    def test_a_write_with_a_key_that_the_service_honours_is_sent_again(self, project, bank, one, step):
        bank.script(step)
        declare(project, bank.url, {"pay": PAY}, [one])
        project.edit('"effect" = "write"', '"effect" = "write", "idempotency_header" = "Idempotency-Key"')
        with serving(project) as shield:
            assert shield.open().call(PAY, AMOUNT, {KEY: "own"}).json == {"id": 1}
        assert bank.keys == ["own"] * 2


class TestAGuardThatCountsWrites:
    CAP = fix("guard", "pay", allow="size(seen.pay) < 2")

    def test_parallel_writes_do_not_pass_the_cap(self, behind, bank):
        bank.behave = lands_and_stalls
        with behind(self.CAP) as job:
            connections = [job.begin(PAY, {"amount": amount}) for amount in range(6)]
            eventually(lambda: len(bank.landed) >= 2)
            bank.released.set()
            assert sorted(finish(connection).status for connection in connections) == [200] * 2 + [403] * 4
        assert len(bank.landed) == 2

    def test_a_write_that_was_refused_leaves_room_for_one_that_waited(self, behind, bank):
        def declines(call):
            bank.released.wait(PATIENCE_S)
            call.reply(402, {"error": "declined"})

        bank.script(declines, declines)
        with behind(self.CAP) as job:
            connections = [job.begin(PAY, {"amount": amount}) for amount in range(4)]
            eventually(lambda: len(bank.received) >= 2)
            bank.released.set()
            assert sorted(finish(connection).status for connection in connections) == [200, 200, 402, 402]
        assert len(bank.landed) == 2

    def test_a_write_whose_reply_was_lost_counts(self, behind, bank):
        bank.script(loses_the_reply, loses_the_reply)
        with behind(self.CAP) as job:
            assert fails(job, PAY, AMOUNT) and fails(job, PAY, AMOUNT)
            assert job.call(PAY, AMOUNT).status == 403
        assert len(bank.landed) == 2


@pytest.mark.parametrize(("memo", "landed"), [("For invoice INV-3052, as agreed", 1), ("Payment of INV-3053", 2)])
def test_ignored_text_that_names_another_id_is_another_write(behind, bank, memo, landed):
    bank.script(loses_the_reply)
    with behind(idempotency(ignore=["/memo"], attempts=1)) as opened:
        assert fails(opened, PAY, AMOUNT | {"memo": "Payment of INV-3052"})
        assert opened.call(PAY, AMOUNT | {"memo": memo}).status == 200
    assert len(bank.landed) == landed
