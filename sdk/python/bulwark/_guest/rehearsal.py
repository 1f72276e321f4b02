"""Takes the model SDKs through their usual calls at build time, against canned replies.

Their first call fills caches of type hints and subclass checks, which costs several times what the call does.
With those in the snapshot, no trial pays for them. Nothing here changes what a trial sees.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_ASKED = {"role": "user", "content": "?"}


def rehearse() -> None:
    for name, scene in ("openai", _chat), ("openai", _responses), ("anthropic", _messages):
        if sdk := sys.modules.get(name):
            # Another version of the SDK may refuse these. Its trials are then slower, and no less right.
            with suppress(Exception):
                scene(sdk)


def _client(kind: Callable[..., Any], reply: dict[str, Any], events: list[dict[str, Any]]) -> Any:
    base = sys.modules[f"{kind.__module__.partition('.')[0]}._base_client"]
    httpx = getattr(base, "httpx2", None) or base.httpx

    def answer(request: Any) -> Any:
        if not json.loads(request.content).get("stream"):
            return httpx.Response(200, json=reply)
        names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        text = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
        return httpx.Response(200, text=text, headers={"content-type": "text/event-stream"})

    kind(api_key="none").close()
    return kind(api_key="none", max_retries=0, http_client=httpx.Client(transport=httpx.MockTransport(answer)))


def _chat(openai: Any) -> None:
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    said = {"role": "assistant", "content": ".", "tool_calls": [call]}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    head = {"id": "i", "created": 1, "model": "m", "usage": usage}
    choice = {"index": 0, "finish_reason": "tool_calls"}
    client = _client(
        openai.OpenAI,
        head | {"object": "chat.completion", "choices": [choice | {"message": said}]},
        [head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": said}]}],
    )
    result = {"role": "tool", "tool_call_id": "c", "content": "."}
    request = {
        "model": "m",
        "messages": [{"role": "system", "content": "."}, _ASKED, said, result],
        "tools": [{"type": "function", "function": {"name": "f", "description": ".", "parameters": _SCHEMA}}],
    }
    client.chat.completions.create(**request)
    list(client.chat.completions.create(**request, stream=True))
    with client.chat.completions.stream(**request) as stream:
        stream.get_final_completion()


def _responses(openai: Any) -> None:
    if "openai.resources.responses.responses" not in sys.modules:
        return
    text = {"type": "output_text", "text": ".", "annotations": []}
    said = {"type": "message", "id": "i", "role": "assistant", "status": "completed", "content": [text]}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    client = _client(openai.OpenAI, {"id": "i", "object": "response", "output": [said, call]}, [])
    result = {"type": "function_call_output", "call_id": "c", "output": "."}
    tool = {"type": "function", "name": "f", "parameters": _SCHEMA}
    client.responses.create(model="m", input=[_ASKED, call, result], tools=[tool])


def _messages(anthropic: Any) -> None:
    text, call = {"type": "text", "text": "."}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "i", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    deltas = [{"type": "text_delta", "text": "."}, {"type": "input_json_delta", "partial_json": "{}"}]
    events: list[dict[str, Any]] = [{"type": "message_start", "message": message}]
    for index, block in enumerate((text, call)):
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": deltas[index]},
            {"type": "content_block_stop", "index": index},
        ]
    events += [
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
        {"type": "message_stop"},
    ]
    client = _client(anthropic.Anthropic, message | {"content": [text, call], "stop_reason": "tool_use"}, events)
    tool = {"name": "f", "description": ".", "input_schema": _SCHEMA}
    request = {"model": "m", "max_tokens": 1, "system": ".", "tools": [tool]}
    said = {"role": "assistant", "content": client.messages.create(**request, messages=[_ASKED]).content}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "."}]}
    with client.messages.stream(**request, messages=[_ASKED, said, result]) as stream:
        stream.get_final_message()
