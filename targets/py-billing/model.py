"""A script in place of Claude, which speaks the Messages API's event stream."""

import json
from collections.abc import Iterator
from typing import Any

from bulwark.backend import Event, Reply

PIECE_CHARS = 24


def reply(request: dict[str, Any]) -> Reply:
    messages = request["messages"]
    return Reply(events=stream(request["model"], len(messages), *decide(messages)), gap_ms=20)


def decide(messages: list[dict[str, Any]]) -> tuple[str | None, Any]:
    """A tool's name and its input, or None and the answer."""
    latest = messages[-1]["content"]
    if isinstance(latest, str):
        return "list_charges", {"email": next(word for word in latest.split() if "@" in word)}
    match json.loads(latest[0]["content"]):
        case {"charges": [first, second]} if first["invoice"] == second["invoice"]:
            return "refund", {"charge": second["id"], "amount": second["amount"]}
        case {"charges": _}:
            return None, "Those charges are for different invoices, so both stand."
        case {"refund": refund}:
            return None, f"Sorry about that. I have refunded ${refund['amount'] / 100:.2f}."
    return None, "Something went wrong, and I could not finish. Please write to us again."


def stream(model: str, step: int, tool: str | None, content: Any) -> Iterator[Event]:
    def event(kind: str, **fields: Any) -> Event:
        return Event({"type": kind, **fields}, name=kind)

    if tool:
        block = {"type": "tool_use", "id": f"toolu_{step}", "name": tool, "input": {}}
        text, delta, field = json.dumps(content), "input_json_delta", "partial_json"
    else:
        block = {"type": "text", "text": ""}
        text, delta, field = content, "text_delta", "text"
    usage = {"input_tokens": 200 * step, "output_tokens": 1}
    message = {"id": f"msg_{step}", "type": "message", "role": "assistant", "model": model, "content": []}
    yield event("message_start", message=message | {"usage": usage})
    yield event("content_block_start", index=0, content_block=block)
    for start in range(0, len(text), PIECE_CHARS):
        yield event("content_block_delta", index=0, delta={"type": delta, field: text[start : start + PIECE_CHARS]})
    yield event("content_block_stop", index=0)
    yield event("message_delta", delta={"stop_reason": "tool_use" if tool else "end_turn"}, usage={"output_tokens": 30})
    yield event("message_stop")
