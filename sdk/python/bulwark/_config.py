"""A manifest's `with` table as a dataclass: its JSON Schema, and parsing that keeps the place of an error."""

import dataclasses
import difflib
import json
from collections.abc import Callable, Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
Schema = dict[str, Any]

_SCALARS: dict[type, tuple[str, str]] = {
    bool: ("boolean", "true or false"),
    int: ("integer", "a whole number"),
    float: ("number", "a number"),
    str: ("string", "a string"),
    NoneType: ("null", "null"),
}
_KEYWORDS = ("description", "minimum", "maximum")


class ConfigError(ValueError):
    """A mistake at a JSON Pointer into the configuration, such as `/wait_ms`. Bulwark shows that line."""

    def __init__(self, pointer: str, message: str) -> None:
        super().__init__(pointer, message)
        self.pointer = pointer
        self.message = message

    def __str__(self) -> str:
        return f"with{self.pointer}: {self.message}"


class _Shape(NamedTuple):
    schema: Schema
    noun: str
    # Looks only at the top of a value, so that a union can pick the member whose error is worth showing.
    fits: Callable[[Any], bool]
    build: Callable[[Any, str], Any] = lambda value, _: value


def schema(kind: type) -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_table(kind, ()).schema}


def parse(kind: type[T], data: Any) -> T:
    return cast(T, _read(_table(kind, ()), data, ""))


def _read(shape: _Shape, value: Any, pointer: str) -> Any:
    if not shape.fits(value):
        raise ConfigError(pointer, f"expected {shape.noun}, found {_shown(value)}")
    return shape.build(value, pointer)


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return json.dumps(value, ensure_ascii=False)[:80]


def _child(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"


def _shape(hint: Any, within: tuple[type, ...]) -> _Shape:
    origin, args = get_origin(hint) or hint, get_args(hint)
    if hint in (Any, object):
        return _Shape({}, "anything", lambda _: True)
    if origin in (Union, UnionType):
        return _union([_shape(member, within) for member in args])
    if origin is Literal:
        return _one_of([(choice, choice) for choice in args])
    if origin is list or (origin is tuple and args[1:] == (...,)):
        return _sequence(origin, _shape(args[0] if args else Any, within))
    if origin is dict and args[:1] in ((), (str,)):
        return _mapping(_shape(args[1] if args else Any, within))
    if origin in _SCALARS:
        name, noun = _SCALARS[origin]
        accepted = (int, float) if origin is float else (origin,)
        return _Shape({"type": name}, noun, lambda value: type(value) in accepted)
    if isinstance(origin, type) and issubclass(origin, Enum):
        return _one_of([(member.value, member) for member in origin])
    if isinstance(origin, type) and dataclasses.is_dataclass(origin):
        return _table(origin, within)
    raise TypeError(f"{within[-1].__name__} has a setting of the type {hint!r}, which a `with` table cannot hold")


def _union(members: list[_Shape]) -> _Shape:
    def build(value: Any, pointer: str) -> Any:
        errors = []
        for member in members:
            try:
                if member.fits(value):
                    return member.build(value, pointer)
            except ConfigError as error:
                errors.append(error)
        raise errors[0]

    noun = " or ".join(member.noun for member in members if member.noun != "null")
    schemas = [member.schema for member in members]
    return _Shape({"anyOf": schemas}, noun, lambda value: any(member.fits(value) for member in members), build)


def _one_of(choices: list[tuple[Any, Any]]) -> _Shape:
    # As text, so that `true` is not taken for 1.
    meanings = {json.dumps(written): meaning for written, meaning in choices}
    return _Shape(
        {"enum": [written for written, _ in choices]},
        "one of " + ", ".join(meanings),
        lambda value: json.dumps(value) in meanings,
        lambda value, _: meanings[json.dumps(value)],
    )


def _sequence(kind: Callable[[Any], Any], items: _Shape) -> _Shape:
    return _Shape(
        {"type": "array", "items": items.schema},
        "a list",
        lambda value: isinstance(value, list),
        lambda value, pointer: kind(_read(items, item, f"{pointer}/{index}") for index, item in enumerate(value)),
    )


def _mapping(items: _Shape) -> _Shape:
    return _Shape(
        {"type": "object", "additionalProperties": items.schema},
        "a table",
        lambda value: isinstance(value, dict),
        lambda value, pointer: {key: _read(items, item, _child(pointer, key)) for key, item in value.items()},
    )


def _table(kind: type, within: tuple[type, ...]) -> _Shape:
    if kind in within:
        raise TypeError(f"the configuration {kind.__name__} contains itself")
    fields = [field for field in dataclasses.fields(kind) if field.init] if dataclasses.is_dataclass(kind) else []
    hints = get_type_hints(kind) if fields else {}
    shapes = {field.name: _setting(field, _shape(hints[field.name], (*within, kind))) for field in fields}
    required = [field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING]

    def build(value: dict[str, Any], pointer: str) -> Any:
        for key in value:
            if key not in shapes:
                raise ConfigError(_child(pointer, key), _unknown(key, list(shapes)))
        for name in required:
            if name not in value:
                raise ConfigError(pointer, f"missing key `{name}`")
        settings = {key: _read(shapes[key], item, _child(pointer, key)) for key, item in value.items()}
        try:
            return kind(**settings)
        except ConfigError as error:  # From __post_init__, which does not know where its table lies.
            raise ConfigError(pointer + error.pointer, error.message) from None

    properties = {name: shape.schema for name, shape in shapes.items()}
    table = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return _Shape(table, "a table", lambda value: isinstance(value, dict), build)


def _setting(field: "dataclasses.Field[Any]", shape: _Shape) -> _Shape:
    """Adds what a field's default and metadata say."""
    keywords = {keyword: field.metadata[keyword] for keyword in _KEYWORDS if keyword in field.metadata}
    default = field.default.value if isinstance(field.default, Enum) else field.default
    if type(default) in _SCALARS:
        keywords["default"] = default

    def build(value: Any, pointer: str) -> Any:
        if type(value) in (int, float):
            _check_bounds(value, keywords, pointer)
        return shape.build(value, pointer)

    return shape._replace(schema=shape.schema | keywords, build=build)


def _check_bounds(value: float, keywords: Mapping[str, Any], pointer: str) -> None:
    if value < keywords.get("minimum", value):
        raise ConfigError(pointer, f"must be at least {keywords['minimum']}, not {value}")
    if value > keywords.get("maximum", value):
        raise ConfigError(pointer, f"must be at most {keywords['maximum']}, not {value}")


def _unknown(key: str, known: list[str]) -> str:
    if not known:
        return f"unknown key `{key}`; there are no settings, which are the fields of a dataclass"
    if near := difflib.get_close_matches(key, known, n=1):
        return f"unknown key `{key}`; did you mean `{near[0]}`?"
    return f"unknown key `{key}`; expected " + ", ".join(f"`{name}`" for name in known)
