"""A billing agent: Claude reads a customer's complaint, looks at their charges, and refunds a duplicate."""

import json
import os
from typing import Any

import anthropic
import bulwark
import httpx2
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam

MODEL = "claude-sonnet-4-5"
SYSTEM = "You handle billing complaints. Refund a charge only if it duplicates another. Amounts are in cents."
MAX_STEPS = 6
ATTEMPTS = 3
TOOLS: list[ToolParam] = [
    {
        "name": "list_charges",
        "description": "Lists a customer's charges.",
        "input_schema": {"type": "object", "properties": {"email": {"type": "string"}}, "required": ["email"]},
    },
    {
        "name": "refund",
        "description": "Refunds some or all of a charge.",
        "input_schema": {
            "type": "object",
            "properties": {"charge": {"type": "string"}, "amount": {"type": "integer"}},
            "required": ["charge", "amount"],
        },
    },
]

claude = anthropic.Anthropic()
billing = httpx2.Client(base_url=os.environ["BILLING_URL"], timeout=2)


def call_billing(method: str, path: str, **options: Any) -> Any:
    for _ in range(ATTEMPTS):
        try:
            response = billing.request(method, path, **options)
        except httpx2.TransportError:
            continue  # A bug: a refund that timed out may have been made.
        if response.status_code < 500:
            return response.json()
    raise RuntimeError(f"the billing service did not answer {method} {path}")


def use_tool(name: str, arguments: dict[str, Any]) -> Any:
    if name == "list_charges":
        return call_billing("GET", "/v1/charges", params=arguments)
    return call_billing("POST", "/v1/refunds", json=arguments)


@bulwark.agent
def run(task: str) -> str:
    messages: list[MessageParam] = [{"role": "user", "content": task}]
    for _ in range(MAX_STEPS):
        with claude.messages.stream(
            model=MODEL, max_tokens=1024, system=SYSTEM, tools=TOOLS, messages=messages
        ) as stream:
            reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in reply.content if block.type == "text")
        results: list[ToolResultBlockParam] = [
            {"type": "tool_result", "tool_use_id": call.id, "content": json.dumps(use_tool(call.name, call.input))}
            for call in calls
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    raise RuntimeError(f"no answer after {MAX_STEPS} steps")


if __name__ == "__main__":
    run.main()
