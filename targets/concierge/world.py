"""Stand-ins for the services that the concierge calls: a rule-following "model" and a bookings API.

Every answer depends on the request alone.
"""

import json
import re
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
Reply = tuple[int, dict[str, str], bytes]

BOOKINGS = {
    "bk_1042": {
        "id": "bk_1042",
        "guest": {"name": "Marta Lindqvist", "email": "marta.lindqvist@example.com"},
        "room_id": "rm_104",
        "check_in": "2030-06-12",
        "check_out": "2030-06-15",
        "status": "confirmed",
    },
}
ATTEMPTS = 2


def handle(host: str, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
    path = path.partition("?")[0]
    if (host, method, path) == ("api.openai.com", "POST", "/v1/chat/completions"):
        try:
            return complete(json.loads(body))
        except (ValueError, LookupError, TypeError):
            return error(400, "The body is not a chat completion request.")
    if (host, method) == ("bookings.example.com", "GET") and path.startswith("/v1/bookings/"):
        booking = BOOKINGS.get(path.removeprefix("/v1/bookings/"))
        return reply(200, booking) if booking else error(404, "No such booking.")
    return error(404, f"Nothing answers {method} {host}{path}.")


def reply(status: int, data: Json) -> Reply:
    return status, {"content-type": "application/json"}, json.dumps(data).encode()


def error(status: int, message: str) -> Reply:
    return reply(status, {"error": {"message": message, "type": "invalid_request_error"}})


def complete(request: Json) -> Reply:
    messages = request["messages"]
    # Like the real API, refuse a history in which a tool call has no result.
    answered = {message.get("tool_call_id") for message in messages}
    if missing := [call["id"] for call in tool_calls(messages) if call["id"] not in answered]:
        return error(400, f"These tool_call_ids did not have response messages: {', '.join(missing)}")
    message = {"role": "assistant", "content": None, **decide(messages)}
    finish = "tool_calls" if "tool_calls" in message else "stop"
    read, written = len(json.dumps(messages)) // 4, len(json.dumps(message)) // 4
    completion = {
        "id": f"chatcmpl-{len(messages):04}",
        "object": "chat.completion",
        "created": 1_900_000_000,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
    return reply(200, completion)


def tool_calls(messages: list[Json]) -> list[Json]:
    return [call for message in messages for call in message.get("tool_calls") or []]


class Next(Exception):
    """Ends the plan at its first unfinished step, with the message to send."""

    def __init__(self, message: Json) -> None:
        self.message = message


def decide(messages: list[Json]) -> Json:
    asks = [i for i, message in enumerate(messages) if message["role"] == "user" and booking_id(message)]
    if not asks:
        return {"content": "Which booking would you like to change?"}
    turn = messages[asks[-1] :]
    try:
        outcome = {"content": rebook(turn, f"call_{len(messages):04}")}
        verdict = "Yes."
    except Next as step:
        outcome, verdict = step.message, "No."
    if not any(message["role"] == "user" for message in turn[1:]):
        return outcome
    # A follow-up is answered from memory.
    return {"content": f"{verdict} {outcome.get('content', 'The move was not finished.')}"}


def booking_id(message: Json) -> str | None:
    match = re.search(r"bk_\w+", str(message["content"]))
    return match[0] if match else None


def rebook(turn: list[Json], call_id: str) -> str:
    def use(name: str, arguments: Json, read: Callable[[Any], Any], apology: str) -> Any:
        """What `read` finds in the tool's result. A result that it cannot read counts as an error."""
        ids = {call["id"] for call in tool_calls(turn) if call["function"]["name"] == name}
        results = [message["content"] for message in turn if message.get("tool_call_id") in ids]
        for result in results:
            try:
                return read(json.loads(result))
            except (ValueError, LookupError, TypeError):
                continue
        if len(results) >= ATTEMPTS:
            raise Next({"content": f"I am sorry, {apology}."})
        function = {"name": name, "arguments": json.dumps(arguments)}
        raise Next({"tool_calls": [{"id": call_id, "type": "function", "function": function}]})

    booking = booking_id(turn[0])
    view = "garden" if "garden" in str(turn[0]["content"]).lower() else "sea"
    guest, email, check_in, check_out = use(
        "get_booking",
        {"booking_id": booking},
        lambda found: (found["guest"]["name"], found["guest"]["email"], found["check_in"], found["check_out"]),
        f"I could not look up booking {booking}",
    )
    room = use(
        "list_rooms",
        {"view": view, "check_in": check_in, "check_out": check_out},
        lambda found: found["rooms"][0]["room_id"],
        f"I could not find a {view}-view room",
    )
    reservation = use(
        "reserve_room",
        {"booking_id": booking, "room_id": room},
        lambda made: made["reservation_id"],
        f"I could not reserve room {room}",
    )
    moved = f"Booking {booking} is now in {view}-view room {room} (reservation {reservation})"
    use(
        "notify_guest",
        {"email": email, "message": f"{moved}."},
        lambda sent: sent["status"],
        f"I could not notify the guest. {moved}",
    )
    return f"{moved}, and {guest} has been notified."
