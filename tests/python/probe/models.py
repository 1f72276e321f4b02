"""The official SDKs, plain and async, with their own timeouts and retries. The model's name picks the trouble."""

from typing import Any

import anthropic
import openai
from timing import timed

ASKED: Any = [{"role": "user", "content": "Weather in Paris?"}]
CASES = ("plain", "busy", "hangs")


def openai_plain(model: str) -> Any:
    return openai.OpenAI().chat.completions.create(model=model, messages=ASKED).choices[0].message.content


async def openai_async(model: str) -> Any:
    reply = await openai.AsyncOpenAI().chat.completions.create(model=model, messages=ASKED)
    return reply.choices[0].message.content


def anthropic_plain(model: str) -> Any:
    return anthropic.Anthropic().messages.create(model=model, max_tokens=9, messages=ASKED).content[0].to_dict()["text"]


async def anthropic_async(model: str) -> Any:
    reply = await anthropic.AsyncAnthropic().messages.create(model=model, max_tokens=9, messages=ASKED)
    return reply.content[0].to_dict()["text"]


def openai_stream() -> Any:
    with openai.OpenAI().chat.completions.stream(model="streams", messages=ASKED) as stream:
        return tool_call(stream.get_final_completion())


async def openai_async_stream() -> Any:
    async with openai.AsyncOpenAI().chat.completions.stream(model="streams", messages=ASKED) as stream:
        return tool_call(await stream.get_final_completion())


def anthropic_stream() -> Any:
    with anthropic.Anthropic().messages.stream(model="streams", max_tokens=9, messages=ASKED) as stream:
        return stream.get_final_message().content[0].to_dict()["input"]


async def anthropic_async_stream() -> Any:
    async with anthropic.AsyncAnthropic().messages.stream(model="streams", max_tokens=9, messages=ASKED) as stream:
        return (await stream.get_final_message()).content[0].to_dict()["input"]


def openai_responses() -> str:
    return openai.OpenAI().responses.create(model="plain", input="Weather in Paris?").output_text


def tool_call(completion: Any) -> Any:
    return completion.choices[0].message.tool_calls[0].function.arguments


def probe() -> dict[str, Any]:
    calls = (openai_plain, openai_async, anthropic_plain, anthropic_async)
    others = (openai_stream, openai_async_stream, anthropic_stream, anthropic_async_stream, openai_responses)
    found = {call.__name__: {case: timed(call, case) for case in CASES} for call in calls}
    return found | {work.__name__: timed(work) for work in others}
