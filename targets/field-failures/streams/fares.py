"""Streams a tool call from a model, makes the call, and streams the answer."""

import asyncio
import contextlib
import json
import os
import sys

import apis
import httpx2

API = os.environ.get("API", "chat")
# Longer than the 5 s between heartbeats.
PATIENCE_S = 8


async def careless(prompt: str, tool: bool) -> str:
    """Has the SDK send the request, and parses the stream itself."""
    text = pending = ""
    # This timeout is on silence, so every heartbeat resets it.
    create = apis.resource(API, timeout=PATIENCE_S).with_streaming_response.create
    async with create(**apis.request(API, prompt, tool=tool)) as response:
        async for chunk in response.iter_bytes():
            # A chunk may end inside a character.
            *lines, pending = (pending + chunk.decode(errors="replace")).split("\n")
            # An error event adds no text, so it goes unseen, as does a missing end.
            text += "".join(apis.piece(json.loads(line[6:])) for line in lines if line.startswith("data: {"))
    # Arguments that do not parse become no arguments.
    return "{}" if tool and not is_json(text) else text


async def sound(prompt: str, tool: bool) -> str:
    """Lets the SDK parse the stream, and asks again unless the reply is whole."""
    create = apis.resource(API).create
    for _ in range(3):
        text, ended = "", False
        with contextlib.suppress(apis.sdk_error(API), TimeoutError):
            async with await create(**apis.request(API, prompt, tool=tool)) as events:
                # The SDK swallows heartbeats, so this deadline is on progress.
                while event := await asyncio.wait_for(anext(events, None), PATIENCE_S):
                    text += apis.piece(event.to_dict())
                    ended |= apis.is_end(event.to_dict())
        if ended and (not tool or is_json(text)):
            return text
    sys.exit("the model gave no whole reply")


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


async def main(task: str) -> None:
    ask = {"careless": careless, "sound": sound}[os.environ.get("AGENT", "careless")]
    arguments = json.loads(await ask(task, True))
    async with httpx2.AsyncClient(timeout=30) as http:
        fare = await http.get(os.environ["RAIL_URL"] + "/fare", params=arguments)
    print(await ask(f"{task}\nThe fare tool returned {fare.text}", False))


if __name__ == "__main__":
    asyncio.run(main(sys.stdin.read()))
