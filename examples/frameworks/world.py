"""Stand-ins for OpenAI, Gemini and Resend, for scripts/stand-ins.py.

The model follows rules: it calls `send_email`, calls it once more if that fails, and then says how it went.
Resend honours idempotency keys, and says on stderr when it delivers a mail.

Two environment variables stage a failure. With LOST_REPLIES=N, Resend carries out its first N requests and drops its
replies. With RATE_LIMITS=N, Gemini answers its first N requests with a 429.
"""

import json
import os
import re
import sys
import threading
import time
import uuid
from collections import Counter
from typing import Any

Json = dict[str, Any]
Reply = tuple[int, dict[str, str], bytes]

ENVIRONMENT = {
    "OPENAI_API_KEY": "made-up-openai-key",
    "GOOGLE_API_KEY": "made-up-google-key",
    "RESEND_API_KEY": "made-up-resend-key",
}
MAIL_IDS: dict[str, str] = {}
REQUEST_COUNTS: Counter[str] = Counter()
LOCK = threading.Lock()


def handle(host: str, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
    match method, host, path:
        case "POST", "api.resend.com", "/emails":
            return resend(headers, json.loads(body))
        case "POST", "api.openai.com", "/v1/responses":
            return responses(json.loads(body))
        case "POST", "api.openai.com", "/v1/chat/completions":
            return chat_completions(json.loads(body))
        case "POST", "api.openai.com", "/v1/traces/ingest":
            return 204, {}, b""
        case "POST", "generativelanguage.googleapis.com", _ if path.endswith(":generateContent"):
            return generate_content(json.loads(body))
    return reply({"error": f"There is no stand-in for {method} {host}{path}."}, 404)


def reply(body: Json, status: int = 200) -> Reply:
    return status, {"content-type": "application/json"}, json.dumps(body).encode()


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def should_fail(variable: str) -> bool:
    """Counts a request, and says whether it is among the first N, where N is the environment variable's value."""
    with LOCK:
        REQUEST_COUNTS[variable] += 1
        return REQUEST_COUNTS[variable] <= int(os.environ.get(variable, "0"))


def resend(headers: dict[str, str], mail: Json) -> Reply:
    if headers.get("authorization") != f"Bearer {ENVIRONMENT['RESEND_API_KEY']}":
        return reply({"message": "The API key is wrong."}, 401)
    key = headers.get("idempotency-key") or new_id("key")
    with LOCK:
        if key not in MAIL_IDS:
            MAIL_IDS[key] = str(uuid.uuid4())
            print(f"Resend delivered a mail to {mail['to']}.", file=sys.stderr)
    if should_fail("LOST_REPLIES"):
        raise ConnectionError
    return reply({"id": MAIL_IDS[key]})


def decide(task: object, results: list[object]) -> Json | str:
    """Gives the arguments of the next call to `send_email`, or else the answer."""
    if any("Sent" in str(result) for result in results):
        return "I have sent the reminder."
    address = re.search(r"[\w.]+@[\w.]+\w", str(task))
    if address is None or len(results) >= 2:
        return "Sorry, I could not send the reminder."
    return {"to": address[0], "subject": "A reminder", "text": "Your invoice is due."}


def last_task(messages: list[Json]) -> tuple[object, list[Json]]:
    """Gives the user's last message, and what came after it."""
    start = max(index for index, message in enumerate(messages) if message.get("role") == "user")
    return messages[start]["content"], messages[start + 1 :]


def responses(request: Json) -> Reply:
    task, later = last_task(request["input"])
    step = decide(task, [item["output"] for item in later if "output" in item])
    item: Json
    if isinstance(step, str):
        content = [{"type": "output_text", "text": step, "annotations": []}]
        item = {"type": "message", "id": new_id("msg"), "role": "assistant", "content": content}
    else:
        call = {"call_id": new_id("call"), "name": "send_email", "arguments": json.dumps(step)}
        item = {"type": "function_call", "id": new_id("fc")} | call
    return reply(
        {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "completed",
            "model": request["model"],
            "output": [item | {"status": "completed"}],
            "tools": [],
        }
    )


def chat_completions(request: Json) -> Reply:
    task, later = last_task(request["messages"])
    step = decide(task, [message["content"] for message in later if message["role"] == "tool"])
    message: Json
    if isinstance(step, str):
        message, reason = {"content": step}, "stop"
    else:
        function = {"name": "send_email", "arguments": json.dumps(step)}
        call = {"id": new_id("call"), "type": "function", "function": function}
        message, reason = {"content": None, "tool_calls": [call]}, "tool_calls"
    return reply(
        {
            "id": new_id("chatcmpl"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request["model"],
            "choices": [{"index": 0, "message": {"role": "assistant"} | message, "finish_reason": reason}],
        }
    )


def generate_content(request: Json) -> Reply:
    if should_fail("RATE_LIMITS"):
        return reply({"error": {"code": 429, "message": "Try again later.", "status": "RESOURCE_EXHAUSTED"}}, 429)
    parts = [part for content in request["contents"] for part in content["parts"]]
    step = decide(parts[0]["text"], [part["functionResponse"] for part in parts if "functionResponse" in part])
    part = {"text": step} if isinstance(step, str) else {"functionCall": {"name": "send_email", "args": step}}
    return reply(
        {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 60, "candidatesTokenCount": 20, "totalTokenCount": 80},
        }
    )
