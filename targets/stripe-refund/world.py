"""Stand-ins for api.openai.com and api.stripe.com, so that agent.py runs without accounts.

For scripts/stand-ins.py. The "model" follows rules, and the shop has one charge, of $100.
"""

import json
import random
import re
import string
import threading
import time
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl, urlsplit

Json = dict[str, Any]
Reply = tuple[int, dict[str, str], bytes]

ENVIRONMENT = {"OPENAI_API_KEY": "made-up-openai-key", "STRIPE_API_KEY": "made-up-stripe-key"}

CHARGE: Json = {
    "id": "ch_3QxTutorial0000000000001",
    "object": "charge",
    "amount": 10000,
    "amount_captured": 10000,
    "amount_refunded": 0,
    "billing_details": {"email": "grace.hopper@navy.example", "name": "Grace Hopper", "phone": "+12025550143"},
    "captured": True,
    "created": 1740000000,
    "currency": "usd",
    "livemode": False,
    "metadata": {},
    "paid": True,
    "refunded": False,
    "status": "succeeded",
}
ANSWERED: dict[str, tuple[dict[str, str], Reply]] = {}
LOCK = threading.Lock()


def handle(host: str, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
    path = urlsplit(path).path
    if host == "api.openai.com":
        return openai(method, path, headers, body)
    if host == "api.stripe.com":
        with LOCK:
            return stripe(method, path, headers, body)
    return error(502, f"There is no stand-in for {host}.")


def reply(body: Json, status: int = 200) -> Reply:
    return status, {"content-type": "application/json"}, json.dumps(body, indent=2).encode() + b"\n"


def error(status: int, message: str, **more: str) -> Reply:
    return reply({"error": {"message": message, "type": "invalid_request_error", **more}}, status)


def new_id(prefix: str) -> str:
    return f"{prefix}_{''.join(random.choices(string.ascii_letters + string.digits, k=24))}"


def new_hex_id(prefix: str) -> str:
    return f"{prefix}_{random.randbytes(24).hex()}"


def openai(method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
    if headers.get("authorization") != f"Bearer {ENVIRONMENT['OPENAI_API_KEY']}":
        return error(401, "Incorrect API key provided.", code="invalid_api_key")
    if (method, path) == ("POST", "/v1/traces/ingest"):
        return 204, {}, b""
    if (method, path) != ("POST", "/v1/responses"):
        return error(404, f"Invalid URL ({method} {path})")
    request = json.loads(body)
    items = request["input"]
    item = decide([{"role": "user", "content": items}] if isinstance(items, str) else items)
    read, written = len(body) // 4, len(json.dumps(item)) // 4
    return reply(
        {
            "id": new_hex_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "completed",
            "error": None,
            "model": request["model"],
            "output": [item],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": request.get("tools", []),
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }
    )


def decide(items: list[Json]) -> Json:
    """Looks up, refunds and answers. Tries a failed tool once more, as models tend to, and then gives up."""
    task = " ".join(str(item["content"]) for item in items if item.get("role") == "user")
    charge, dollars = re.search(r"\bch_\w+", task), re.search(r"\$(\d+(?:\.\d\d)?)", task)
    if not charge or not dollars:
        return say("Which charge should I refund, and how much?")
    steps: Json = {
        "look_up_charge": {"charge_id": charge[0]},
        "refund_charge": {"charge_id": charge[0], "amount": int(Decimal(dollars[1]) * 100)},
    }
    for tool, arguments in steps.items():
        calls = {item["call_id"] for item in items if item.get("name") == tool}
        outputs = [str(item["output"]) for item in items if "output" in item and item["call_id"] in calls]
        if all(output.startswith("An error occurred") for output in outputs):
            return call(tool, arguments) if len(outputs) < 2 else say("Sorry, I could not complete the refund.")
    return say(f"I have refunded {dollars[0]} of charge {charge[0]}.")


def call(tool: str, arguments: Json) -> Json:
    return {
        "id": new_hex_id("fc"),
        "type": "function_call",
        "status": "completed",
        "call_id": new_id("call"),
        "name": tool,
        "arguments": json.dumps(arguments, separators=(",", ":")),
    }


def say(text: str) -> Json:
    content = [{"type": "output_text", "annotations": [], "text": text}]
    return {"id": new_hex_id("msg"), "type": "message", "status": "completed", "role": "assistant", "content": content}


def stripe(method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
    if headers.get("authorization") != f"Bearer {ENVIRONMENT['STRIPE_API_KEY']}":
        return error(401, "Invalid API Key provided.")
    if method == "GET" and (found := re.fullmatch(r"/v1/charges/([^/]+)", path)):
        return reply(CHARGE) if found[1] == CHARGE["id"] else no_such_charge(found[1], "id")
    if (method, path) != ("POST", "/v1/refunds"):
        return error(404, f"Unrecognized request URL ({method}: {path}).")
    form, key = dict(parse_qsl(body.decode())), headers.get("idempotency-key")
    if key in ANSWERED:
        first_form, (status, first_headers, first_body) = ANSWERED[key]
        if form != first_form:
            message = (
                "Keys for idempotent requests can only be used with the same parameters they were first used with."
            )
            return error(400, message, type="idempotency_error")
        return status, first_headers | {"idempotent-replayed": "true"}, first_body
    # A request that fails validation does not use up its key.
    if not re.fullmatch(r"[1-9][0-9]*", form.get("amount", "1")):
        return error(400, f"Invalid integer: {form['amount']}", code="parameter_invalid_integer", param="amount")
    answer = refund(form)
    if key:
        ANSWERED[key] = form, answer
    return answer


def no_such_charge(charge_id: str, param: str) -> Reply:
    return error(404, f"No such charge: '{charge_id}'", code="resource_missing", param=param)


def refund(form: dict[str, str]) -> Reply:
    if form.get("charge") != CHARGE["id"]:
        return no_such_charge(form.get("charge", ""), "charge")
    left = CHARGE["amount"] - CHARGE["amount_refunded"]
    amount = int(form.get("amount", left))
    if not left:
        return error(400, f"Charge {CHARGE['id']} has already been refunded.", code="charge_already_refunded")
    if amount > left:
        limit = "unrefunded amount on charge" if CHARGE["amount_refunded"] else "charge amount"
        message = f"Refund amount (${amount / 100:.2f}) is greater than {limit} (${left / 100:.2f})"
        return error(400, message, param="amount")
    CHARGE["amount_refunded"] += amount
    CHARGE["refunded"] = amount == left
    return reply(
        {
            "id": new_id("re"),
            "object": "refund",
            "amount": amount,
            "charge": CHARGE["id"],
            "created": int(time.time()),
            "currency": CHARGE["currency"],
            "metadata": {},
            "reason": form.get("reason"),
            "status": "succeeded",
        }
    )
