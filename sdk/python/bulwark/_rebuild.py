"""JSON back to the type that a function says it returns."""

import dataclasses
import json
import sys
from collections import abc
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from bulwark._encode import dumps, encode

T = TypeVar("T")


def rebuild(data: Any, annotation: object, namespace: dict[str, Any]) -> Any:
    """Returns `data` as the annotated type, or untouched if it does not fit."""
    try:
        # Resolved alone, since a parameter's annotation may name something imported only for type checkers.
        holder = SimpleNamespace(__annotations__={"return": annotation})
        return _build(data, get_type_hints(holder, namespace)["return"])
    except Exception:  # Constructors and validators can raise anything.
        return data


def _build(data: Any, hint: Any) -> Any:
    origin, args = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return _build(data, args[0])
    if origin in (Union, UnionType):
        for member in args:
            with suppress(Exception):
                return _build(data, member)
        raise TypeError("no member of the union fits")
    if origin is Literal:
        return args[[encode(choice) for choice in args].index(data)]
    if hasattr(hint, "__supertype__"):  # NewType
        return _build(data, hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":
        return _build(data, hint.__value__)
    if hint is None:
        return _expect(data, NoneType)
    if origin in (Any, object) or not isinstance(origin, type):
        return data
    return _instance(data, origin, args)


def _instance(data: Any, kind: Any, args: tuple[Any, ...]) -> Any:
    # Scalars are checked and never coerced, which would undo a fault such as a quoted number.
    if kind is float and isinstance(data, int):
        return data
    if kind in (NoneType, bool, int, float, str):
        return _expect(data, kind)
    if issubclass(kind, Enum):
        return kind(data)
    if issubclass(kind, date | time):
        return kind.fromisoformat(data)
    if issubclass(kind, timedelta):
        return kind(seconds=data)
    if issubclass(kind, Decimal | UUID | PurePath):
        return kind(_expect(data, str))
    if dataclasses.is_dataclass(kind):
        return _dataclass(_expect(data, dict), kind)
    if issubclass(kind, tuple):
        return _tuple(_expect(data, list), kind, args)
    if kind in (list, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection, abc.Set):
        items = [_build(item, args[0] if args else Any) for item in _expect(data, list)]
        return kind(items) if kind in (set, frozenset) else set(items) if kind is abc.Set else items
    if hasattr(kind, "__required_keys__"):  # TypedDict
        hints = get_type_hints(kind)
        return {key: _build(item, hints.get(key, Any)) for key, item in _expect(data, dict).items()}
    if kind in (dict, abc.Mapping, abc.MutableMapping):
        keys, values = args or (Any, Any)
        return {_key(key, keys): _build(item, values) for key, item in _expect(data, dict).items()}
    pydantic = sys.modules["pydantic"]  # If it is not loaded, no type is left that could fit.
    if hasattr(pydantic, "TypeAdapter"):
        return pydantic.TypeAdapter(kind[args] if args else kind).validate_json(dumps(data))
    return pydantic.parse_obj_as(kind, data)


def _expect(data: object, kind: type[T]) -> T:
    if not isinstance(data, kind):
        raise TypeError(f"not a {kind.__name__}")
    return data


def _key(key: str, hint: Any) -> Any:
    try:
        return _build(key, hint)
    except (TypeError, ValueError):
        return _build(json.loads(key), hint)


def _dataclass(data: dict[str, Any], kind: Any) -> Any:
    hints = get_type_hints(kind)
    values = {name: _build(item, hints[name]) for name, item in data.items()}
    late = {field.name: values.pop(field.name) for field in dataclasses.fields(kind) if not field.init}
    instance = kind(**values)
    for name, value in late.items():
        object.__setattr__(instance, name, value)  # The class may be frozen.
    return instance


def _tuple(data: list[Any], kind: Any, args: tuple[Any, ...]) -> Any:
    if hasattr(kind, "_fields"):
        hints = get_type_hints(kind)
        return kind(*(_build(item, hints.get(name, Any)) for item, name in zip(data, kind._fields, strict=True)))
    if not args or args[-1] is ...:
        args = (args[0] if args else Any,) * len(data)
    return tuple(_build(item, hint) for item, hint in zip(data, args, strict=True))
