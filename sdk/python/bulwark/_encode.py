"""Python values to JSON that is the same on every run."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID


class NoJsonForm(TypeError):
    pass


def dumps(data: object) -> str:
    # Keys keep their order: frameworks show a result to the model as it prints.
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    # A lone surrogate has no UTF-8 form, and becomes its JSON escape.
    return text.encode(errors="backslashreplace").decode()


def encode(value: object) -> Any:
    """Returns plain JSON data, or raises NoJsonForm."""
    try:
        return _encode(value)
    except RecursionError:
        raise NoJsonForm("it contains itself") from None


def _encode(value: object) -> Any:
    if isinstance(value, Enum):
        return _encode(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        raise NoJsonForm(f"{value} is not a JSON number")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal | UUID | PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {_key(key): _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, set | frozenset):
        # A set's order changes with the process's hash seed.
        return sorted((_encode(item) for item in value), key=dumps)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    pydantic = sys.modules.get("pydantic")
    if pydantic and isinstance(value, pydantic.BaseModel):
        return _model(value)
    raise NoJsonForm(f"{type(value).__qualname__} has no JSON form")


def _key(key: object) -> str:
    data = _encode(key)
    return data if isinstance(data, str) else dumps(data)


def _model(model: Any) -> Any:
    if not hasattr(model, "model_dump"):  # pydantic 1
        return _encode(model.dict(by_alias=True))
    try:
        data = model.model_dump(mode="json", by_alias=True, round_trip=True)
        native = model.model_dump(by_alias=True, round_trip=True)
    except (TypeError, ValueError) as error:
        raise NoJsonForm(str(error)) from error
    return _encode(_sort_sets(data, native))


def _sort_sets(data: Any, native: object) -> Any:
    """Pydantic writes sets in hash order; its Python dump shows which lists those are."""
    if isinstance(data, list) and isinstance(native, set | frozenset):
        return sorted(data, key=dumps)
    if isinstance(data, list) and isinstance(native, list | tuple) and len(data) == len(native):
        return [_sort_sets(item, twin) for item, twin in zip(data, native, strict=True)]
    if isinstance(data, dict) and isinstance(native, dict) and len(data) == len(native):
        return {key: _sort_sets(item, twin) for (key, item), twin in zip(data.items(), native.values(), strict=True)}
    return data
