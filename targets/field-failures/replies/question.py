"""Asks a model one question."""

import json
import os
import sys
import time

from openai import OpenAI, RateLimitError
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam


def careless(messages: list[ChatCompletionMessageParam]) -> str | None:
    client = OpenAI(max_retries=0)
    for _ in range(3):
        try:
            raw = client.chat.completions.with_raw_response.create(model="scripted", messages=messages)
        except RateLimitError as error:
            # Retry-After may be a date, and is not the only header that names a wait.
            time.sleep(float(error.response.headers.get("retry-after", 1)))
            continue
        # A 200 need not be JSON, and this validates fields that nothing reads.
        return ChatCompletion.model_validate(json.loads(raw.text)).choices[0].message.content
    return "The model is busy."


def sound(messages: list[ChatCompletionMessageParam]) -> str | None:
    # The SDK's own retries honour both headers, and it does not validate what it is not asked for.
    client = OpenAI()
    for _ in range(3):
        reply: object = client.chat.completions.create(model="scripted", messages=messages)
        # Whatever its annotation says, the SDK returns a body that is not JSON as a string.
        if isinstance(reply, ChatCompletion):
            return reply.choices[0].message.content
    return "The model could not be reached."


if __name__ == "__main__":
    agent = {"careless": careless, "sound": sound}[os.environ.get("AGENT", "careless")]
    print(agent([{"role": "user", "content": sys.stdin.read()}]))
