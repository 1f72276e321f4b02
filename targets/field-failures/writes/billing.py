"""Lets a model charge an invoice, and then sends the receipt. The two agents differ only in their idempotency keys."""

import json
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any

import httpx2
from openai import OpenAI
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam

Keys = Callable[[str, dict[str, Any]], str | None]

CHARGE: ChatCompletionFunctionToolParam = {"type": "function", "function": {"name": "charge"}}


def careless(path: str, body: dict[str, Any]) -> str | None:
    # What SDKs do by default: a payment's makes a key for each call, and a mailer's makes none.
    return str(uuid.uuid4()) if path == "/charges" else None


def sound(path: str, body: dict[str, Any]) -> str | None:
    # The same intent gives the same key, however often the model asks.
    return f"{path}/invoice-{body['invoice']}"


def post(path: str, body: dict[str, Any], keys: Keys) -> bool:
    """Makes three attempts with one key, as an SDK does."""
    key = keys(path, body)
    headers = {"Idempotency-Key": key} if key else {}
    for _ in range(3):
        try:
            return httpx2.post(os.environ["SHOP_URL"] + path, json=body, headers=headers, timeout=1.5).is_success
        except httpx2.TransportError:
            continue
    return False


def main(keys: Keys) -> None:
    client = OpenAI()
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": sys.stdin.read()}]
    while True:
        reply = client.chat.completions.create(model="scripted", messages=messages, tools=[CHARGE]).choices[0].message
        if not reply.tool_calls:
            break
        call = reply.tool_calls[0]
        assert call.type == "function"
        result = "charged" if post("/charges", json.loads(call.function.arguments), keys) else "connection error"
        function: Any = call.function.to_dict()
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    post("/messages", {"invoice": 7, "text": reply.content}, keys)
    print(reply.content)


if __name__ == "__main__":
    main({"careless": careless, "sound": sound}[os.environ.get("AGENT", "careless")])
