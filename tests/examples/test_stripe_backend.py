"""The built-in Stripe backend, as the official SDK sees it."""

import json
import sys
import textwrap

import pytest
import stripe
import stripe.params

from support.shield import toml

ROUTES = {
    "ChargeCreateParams": "POST /v1/charges",
    "ChargeListParams": "GET /v1/charges",
    "ChargeRetrieveParams": "GET /v1/charges/{id}",
    "ChargeListRefundsParams": "GET /v1/charges/{id}/refunds",
    "RefundCreateParams": "POST /v1/refunds",
    "RefundListParams": "GET /v1/refunds",
    "RefundRetrieveParams": "GET /v1/refunds/{id}",
}
PRELUDE = """
import json, stripe, time

stripe.api_key, stripe.max_network_retries = "made-up", 0

def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except stripe.StripeError as error:
        return [type(error).__name__, error.http_status, error.code, error.error and error.error.param]

def say(*values):
    print(json.dumps(values))
"""


def declare(project, source, check="true", latency_ms=0):
    """An account with one charge, and an agent that runs `source`. `check` must hold at its end."""

    def endpoint(route):
        write = {"effect": "write", "idempotency_header": "Idempotency-Key", "latency_ms": latency_ms}
        return {"service": "stripe", "route": route} | (
            write if "POST" in route else {"effect": "read", "latency_ms": 0}
        )

    backend = {"use": "stripe", "with": {"charges": [{"id": "ch_1", "amount": 10_000}]}}
    manifest = {
        "name": "stripe",
        "tasks": ["Go."],
        "agent": {"command": [sys.executable, "-B", "agent.py"]},
        "services": {"stripe": {"url": "https://api.stripe.com", "backend": backend}},
        "endpoints": {name.lower(): endpoint(route) for name, route in ROUTES.items()},
        "rules": [{"says": "The books are right.", "check": f"!crashed && {check}"}],
    }
    project.write("bulwark.toml", "".join(f"{key} = {toml(value)}\n" for key, value in manifest.items()))
    project.write("agent.py", PRELUDE + textwrap.dedent(source))


def said(project, source, check="true", **options):
    declare(project, source, check, **options)
    return json.loads(project.json("replay --seed 1", 0)["answer"])


def test_a_misspelled_amount_is_refused_and_refunds_nothing(project):
    source = (
        "say(refusal(stripe.Refund.create, charge='ch_1', ammount=500), stripe.Charge.retrieve('ch_1').amount_refunded)"
    )
    got = said(project, source, "ledger.stripe.refunded == 0 && size(effects.refundcreateparams) == 0")
    assert got == [["InvalidRequestError", 400, "parameter_unknown", "ammount"], 0]


@pytest.mark.realtime
def test_a_key_in_progress_is_a_409_and_then_gives_the_first_result(project):
    source = """
        refund = dict(charge="ch_1", amount=500, idempotency_key="first")
        stripe.default_http_client = stripe.RequestsClient(timeout=(60, 0.2))
        timed_out = refusal(stripe.Refund.create, **refund)
        stripe.default_http_client = stripe.RequestsClient()
        try:
            stripe.Refund.create(**refund)
        except stripe.StripeError as error:
            busy = [error.http_status, error.error.code, error.headers["stripe-should-retry"]]
        # The 409 tells the SDK to try again by itself.
        again = stripe.Refund.create(**refund, max_network_retries=5)
        say(timed_out[0], busy, again.amount, again.last_response.headers["idempotent-replayed"])
    """
    check = "ledger.stripe.refunded == 500 && size(effects.refundcreateparams) == 1"
    got = said(project, source, check, latency_ms=1500)
    assert got == ["APIConnectionError", [409, "idempotency_key_in_use", "true"], 500, "true"]


@pytest.mark.parametrize(
    ("call", "gap"),
    [
        ("stripe.Refund.create(charge='ch_1', reverse_transfer=True)", "the parameter `reverse_transfer`"),
        ("stripe.Charge.create(amount=500, currency='usd', source='tok_visa', capture=False)", "a charge that is not"),
    ],
    ids=["a parameter", "a value"],
)
def test_what_is_not_modelled_is_a_gap(project, call, gap):
    declare(project, call)
    assert f"does not model {gap}" in project.run("replay --seed 1", 2).stderr


def test_lists_go_by_created_and_ending_before(project):
    source = """
        ids = [stripe.Refund.create(charge="ch_1", amount=amount).id for amount in (1, 2, 3)]
        time.sleep(1)
        last = stripe.Refund.create(charge="ch_1", amount=4).created
        amounts = lambda refunds: [refund.amount for refund in refunds]
        page = stripe.Refund.list(ending_before=ids[0], limit=2)
        bounds = last, {"gte": last}, {"gt": last}, {"lt": last}, {"lte": last}
        by_time = [amounts(stripe.Refund.list(created=bound)) for bound in bounds]
        say(by_time, amounts(page), amounts(page.auto_paging_iter()))
    """
    by_time, page, pages = said(project, source)
    assert by_time == [[4], [4], [], [3, 2, 1], [4, 3, 2, 1]]
    assert (page, pages) == ([3, 2], [2, 3, 4])


def test_a_list_goes_by_the_agents_own_clock_too(project):
    source = """
        stripe.Refund.create(charge="ch_1")
        say(*(len(stripe.Refund.list(created={"gte": int(time.time()) + lead}).data) for lead in (-3600, 3600)))
    """
    assert said(project, source) == [1, 0]


def test_a_declined_card_is_not_charged(project):
    source = "say(refusal(stripe.Charge.create, amount=500, currency='usd', source='tok_chargeDeclined'))"
    assert said(project, source, "ledger.stripe.charged == 0") == [["CardError", 402, "card_declined", None]]


def test_no_parameter_of_the_sdk_is_unknown(project):
    def names(params):
        return getattr(stripe.params, params).__annotations__.keys() - stripe.RequestOptions.__annotations__.keys()

    # Each route also gets a misspelled name, which shows that the check can fail there.
    calls = [(route, name) for params, route in ROUTES.items() for name in [*sorted(names(params)), "ammount"]]
    assert {("POST /v1/refunds", "reverse_transfer"), ("GET /v1/charges/{id}", "expand")} < set(calls)
    # A trial with a gap shows no answer, so the agent writes what it got to a file.
    source = f"""
        client, got = stripe.StripeClient("made-up", max_network_retries=0), []
        for route, name in {calls!r}:
            got.append(refusal(client.raw_request, *route.format(id="ch_1").lower().split(), **{{name: "1"}}))
        open("kept/got.json", "w").write(json.dumps(got))
    """
    declare(project, source)
    project.edit('"agent.py"]', '"agent.py"], keep = ["kept"]')
    assert "does not model" in project.run("replay --seed 1", 2).stderr
    got = zip(calls, json.loads(project.read("kept/got.json")), strict=True)
    unknown = [call for call, refusal in got if refusal and refusal[2] == "parameter_unknown"]
    assert unknown == [(route, "ammount") for route in ROUTES.values()]
