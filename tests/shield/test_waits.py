"""When a fix waits and tries again, by the headers that GitHub and Stripe document."""

import math
import time

import pytest

from support.http_services import Ledger, answers, declare, succeeds
from support.shield import fix, serving

ROUTES = {"read": "GET /issues", "write": "POST /issues"}
# Each fix, and the effect that it is tried on.
WAITING = [("retry-after", "read"), ("idempotency", "write")]

each_fix_that_waits = pytest.mark.parametrize(("use", "effect"), WAITING)
each_fix_that_retries = pytest.mark.parametrize(("use", "effect"), [*WAITING, ("backoff", "read")])


@pytest.fixture
def call(project, use, effect):
    """Gives a function that makes one call to a service that behaves so. It returns the status and the attempts."""

    def made(behave):
        service.received.clear()
        service.behave = behave
        return shield.open().call(ROUTES[effect]).status, len(service.received)

    with Ledger() as service:
        declare(project, service.url, ROUTES, [fix(use, effect, attempts=2)])
        with serving(project) as shield:
            yield made


def once(status, headers):
    steps = iter([answers(status, headers=headers)])
    return lambda call: next(steps, succeeds)(call)


def until(opens_at, status, headers):
    """Refuses each call before that time, so a fix that does not wait has spent both its attempts."""
    return lambda call: succeeds(call) if time.time() >= opens_at else call.reply(status, {}, headers)


def quota(remaining, reset):
    return {"x-ratelimit-limit": 5000, "x-ratelimit-remaining": remaining, "x-ratelimit-reset": math.ceil(reset)}


@each_fix_that_waits
def test_a_reset_counts_only_when_no_quota_is_left(call):
    in_an_hour = time.time() + 3600
    assert call(once(502, quota(4990, in_an_hour))) == (200, 2)
    assert call(once(429, quota(0, in_an_hour))) == (429, 1)


@each_fix_that_waits
def test_a_403_with_no_quota_left_is_waited_out(call):
    opens_at = time.time() + 0.5
    assert call(until(opens_at, 403, quota(0, opens_at)))[0] == 200


@each_fix_that_waits
def test_a_403_with_retry_after_is_waited_out(call):
    assert call(until(time.time() + 0.8, 403, quota(4990, time.time() + 3600) | {"retry-after": 1}))[0] == 200


@each_fix_that_retries
def test_any_other_403_goes_straight_to_the_agent(call):
    assert call(once(403, {})) == call(once(403, quota(4990, time.time() + 1))) == (403, 1)


@each_fix_that_waits
def test_a_reset_may_be_in_milliseconds_since_1970(call):
    opens_at = time.time() + 0.5
    assert call(until(opens_at, 429, quota(0, (opens_at + 0.01) * 1000)))[0] == 200


@each_fix_that_retries
def test_stripe_says_whether_to_retry(call):
    assert call(once(500, {"stripe-should-retry": "false"})) == (500, 1)
    assert call(once(400, {"stripe-should-retry": "true"})) == (200, 2)
