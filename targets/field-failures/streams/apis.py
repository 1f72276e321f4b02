"""What differs between the three model APIs: how to ask, and how to read an event."""

from typing import Any

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS: dict[str, dict[str, Any]] = {
    "chat": {
        "tools": [{"type": "function", "function": {"name": "fare", "parameters": SCHEMA}}],
        "tool_choice": "required",
    },
    "responses": {"tools": [{"type": "function", "name": "fare", "parameters": SCHEMA}], "tool_choice": "required"},
    "messages": {"tools": [{"name": "fare", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
}


def resource(api: str, **options: Any) -> Any:
    """The part of the official SDK that has this API's `create`. Only that SDK is imported, since each is slow to."""
    if api == "messages":
        from anthropic import AsyncAnthropic

        return AsyncAnthropic(**options).messages
    from openai import AsyncOpenAI

    client = AsyncOpenAI(**options)
    return client.responses if api == "responses" else client.chat.completions


def sdk_error(api: str) -> type[Exception]:
    if api == "messages":
        import anthropic

        return anthropic.APIError
    import openai

    return openai.APIError


def request(api: str, prompt: str, *, tool: bool, stream: bool = True) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}]
    fields = {"input": messages} if api == "responses" else {"messages": messages, "max_tokens": 256}
    return {"model": "scripted", "stream": stream, **fields, **(TOOLS[api] if tool else {})}


def piece(event: dict[str, Any]) -> str:
    """The text, or the tool's arguments, that an event adds."""
    match event:
        case {"choices": [{"delta": {"content": str(text)}}]}:
            return text
        case {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": str(text)}}]}}]}:
            return text
        case {"type": "response.output_text.delta" | "response.function_call_arguments.delta", "delta": str(text)}:
            return text
        case {"delta": {"text": str(text)} | {"partial_json": str(text)}}:
            return text
    return ""


def is_end(event: dict[str, Any]) -> bool:
    """Whether the event says that the model finished of its own accord."""
    match event:
        case {"choices": [{"finish_reason": "stop" | "tool_calls"}]} | {"type": "response.completed"}:
            return True
        case {"delta": {"stop_reason": "end_turn" | "tool_use"}}:
            return True
    return False
