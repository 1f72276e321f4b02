"""The request body for a call."""

import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from bulwark._encode import NoJsonForm, dumps, encode

# Contexts that are dataclasses or models, and so could have a JSON form, but hold ids and counts of one run.
_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("fastmcp", "Context"),
    ("langgraph", "Runtime"),
    ("langgraph", "ToolRuntime"),
    ("mcp", "Context"),
    ("pydantic_ai", "RunContext"),
}
# LangChain injects plain dicts and strings, which only the annotation gives away. It may be unevaluated text.
_INJECTED = re.compile(r"\b(RunnableConfig|InjectedState|InjectedToolCallId)\b")


def request_body(bound: inspect.BoundArguments, skip: Collection[str]) -> str:
    bound.apply_defaults()
    body: dict[str, Any] = {}
    for index, (name, value) in enumerate(bound.arguments.items()):
        parameter = bound.signature.parameters[name]
        if name in skip or (index == 0 and name in ("self", "cls")) or _INJECTED.search(str(parameter.annotation)):
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            body[name] = _sendable({key: value[key] for key in sorted(value) if key not in skip})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            body[name] = list(_sendable(dict(enumerate(value))).values())
        else:
            body |= _sendable({name: value})
    return dumps(body)


def _sendable(arguments: Mapping[Any, object]) -> dict[Any, Any]:
    kept = {}
    for key, value in arguments.items():
        if not _is_context(value):
            with suppress(NoJsonForm):
                kept[key] = encode(value)
    return kept


def _is_context(value: object) -> bool:
    return any((base.__module__.partition(".")[0], base.__name__) in _CONTEXTS for base in type(value).__mro__)
