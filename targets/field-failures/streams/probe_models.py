"""For check.py: prints what the official SDKs make of a text and a tool call, streamed and whole, on each API named.

Streams go through the SDKs' own accumulators, which are stricter than a bare loop over the events.
"""

import asyncio
import gc
import json
import sys
from typing import Any

import apis

PATIENCE_S = 25


def describe(reply: dict[str, Any]) -> str:
    """A whole reply of any of the APIs, in one line: its parts, why it ended, and its null fields."""
    parts: list[dict[str, Any]] = []
    if "choices" in reply:
        if not reply["choices"]:
            return "no choices"
        message, end = reply["choices"][0]["message"], reply["choices"][0]["finish_reason"]
        parts += [{"text": message["content"]}] if message.get("content") else []
        parts += [{"refusal": message["refusal"]}] if message.get("refusal") else []
        parts += [call["function"] for call in message.get("tool_calls") or []]
    elif "output" in reply:
        parts += [part for item in reply["output"] for part in item.get("content", [item])]
        why = reply.get("incomplete_details") or reply.get("error") or {}
        end = " ".join([reply["status"], *(why[key] for key in ("reason", "code") if key in why)])
    else:
        parts, end = reply["content"], reply["stop_reason"]
    nulls = [f"{key}=null" for key in ("usage", "created", "created_at") if key in reply and reply[key] is None]
    return " ".join([*map(describe_part, parts), f"/{end}", *nulls])


def describe_part(part: dict[str, Any]) -> str:
    match part:
        case {"text": str(text)}:
            return text
        case {"refusal": text}:
            return f"refusal: {text}"
        case {"name": name, "arguments": arguments}:
            return f"{name}({arguments})"
        case {"name": name, "input": arguments}:
            return f"{name}({json.dumps(arguments)})"
    return f"<{part['type']}>"


async def streamed(api: str, resource: Any, request: dict[str, Any], seen: list[str]) -> str:
    del request["stream"]
    last = "nothing"
    async with resource.stream(**request) as stream:
        async for wrapped in stream:
            event = (wrapped.chunk if wrapped.type == "chunk" else wrapped).to_dict(warnings=False)
            seen.append(apis.piece(event))
            if event.get("choices") == [] or wrapped.type in ("error", "message_annotation"):
                seen.append(f"<{wrapped.type}>")
            last = describe(event["response"]) if "response" in event else last
        if api == "responses":
            return last
        final = await (stream.get_final_completion() if api == "chat" else stream.get_final_message())
        return describe(final.to_dict(warnings=False))


async def call(api: str, resource: Any, tool: bool, stream: bool) -> str:
    """For a stream, what its deltas held comes first, and then `=>`."""
    request = apis.request(api, "What does a ticket to Kyoto cost?", tool=tool, stream=stream)
    seen: list[str] = []
    try:
        async with asyncio.timeout(PATIENCE_S):
            if stream:
                result = await streamed(api, resource, request, seen)
            else:
                result = describe((await resource.create(**request)).to_dict(warnings=False))
    except Exception as error:
        result = f"{type(error).__name__}: {getattr(error, 'body', None) or error}"
    return f"{''.join(seen)} => {result}" if stream else result


async def main(names: list[str]) -> None:
    # With no retries, an error shows as the exception that the SDK has for it.
    resources = {api: apis.resource(api, max_retries=0) for api in names}
    calls = {
        f"{api} {kind} {form}": call(api, resource, kind == "tool", form == "stream")
        for api, resource in resources.items()
        for kind in ("text", "tool")
        for form in ("stream", "whole")
    }
    print(json.dumps(dict(zip(calls, await asyncio.gather(*calls.values()), strict=True))))


if __name__ == "__main__":
    # Importing the SDKs makes many objects and no garbage, and collecting takes much of a short run.
    gc.disable()
    asyncio.run(main(sys.argv[1:]))
