"""The HTTP values that backends and layers share."""

import json as _json
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn
from urllib.parse import parse_qsl

Effect = Literal["read", "write", "model"]
HeadersLike = Mapping[str, str] | Iterable[tuple[str, str]]

# None is a JSON value, so it cannot mean "no JSON".
ABSENT: Any = object()


class Headers(MutableMapping[str, str]):
    """Header fields in order, with names in any case. Reading a name gives its first value; setting it replaces all."""

    def __init__(self, fields: HeadersLike = ()) -> None:
        self._fields: list[tuple[str, str]] = []
        if isinstance(fields, Mapping):
            fields = fields.pairs() if isinstance(fields, Headers) else list(fields.items())
        for name, value in fields:
            self.add(name, value)

    def add(self, name: str, value: str) -> None:
        """Adds a value, and keeps any that the name has."""
        if not isinstance(value, str):
            raise TypeError(f"the header {name} must be a str, not {type(value).__name__}")
        self._fields.append((name.lower(), value))

    def pairs(self) -> list[tuple[str, str]]:
        """Every field, with repeated names."""
        return list(self._fields)

    def __getitem__(self, name: str) -> str:
        for key, value in self._fields:
            if key == name.lower():
                return value
        raise KeyError(name)

    def __setitem__(self, name: str, value: str) -> None:
        self.pop(name, None)
        self.add(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._fields = [pair for pair in self._fields if pair[0] != name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self._fields))

    def __len__(self) -> int:
        return len(dict(self._fields))

    def __repr__(self) -> str:
        return f"Headers({self._fields!r})"


@dataclass(init=False)
class Request:
    """A request, with its whole body. `path` has the query too, as on the wire: `/orders/7?expand=items`."""

    service: str
    method: str
    path: str
    headers: Headers
    body: bytes

    def __init__(
        self,
        service: str,
        method: str,
        path: str,
        *,
        headers: HeadersLike = (),
        body: bytes | str = b"",
        json: Any = ABSENT,
    ) -> None:
        self.service, self.method, self.path = service, method.upper(), path
        self.headers = Headers(headers)
        self.body = content(self.headers, body, json)

    @property
    def query(self) -> dict[str, str]:
        """The query's fields. Of a repeated name, the last."""
        return dict(parse_qsl(self.path.partition("?")[2], keep_blank_values=True))

    def json(self) -> Any:
        """The body as JSON, or None if it is not."""
        return parse_json(self.body)

    def form(self) -> dict[str, str]:
        """The body as a form. Of a repeated name, the last."""
        return dict(parse_qsl(self.body.decode(errors="replace"), keep_blank_values=True))


@dataclass(frozen=True)
class Route:
    """The endpoint that a request matched, and the values of its `{parameters}`."""

    endpoint: str
    effect: Effect = "read"
    params: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Endpoint:
    """An endpoint of the manifest. `path` is the one to request, with any `{parameters}` left in place."""

    name: str
    service: str
    method: str
    path: str
    effect: Effect


def content(headers: Headers, body: bytes | str, json: Any) -> bytes:
    """The bytes of a message that was given `body` or `json`. JSON is labelled in `headers`."""
    if json is ABSENT:
        return as_bytes(body)
    if body:
        raise TypeError("a message takes `body` or `json`, not both")
    headers.setdefault("content-type", "application/json")
    return dump_json(json).encode()


def as_bytes(data: bytes | str) -> bytes:
    if isinstance(data, str):
        return data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"a body must be bytes or a str, not {type(data).__name__}")


def dump_json(value: Any) -> str:
    return _json.dumps(value, separators=(",", ":"), allow_nan=False)


def parse_json(body: bytes) -> Any:
    try:
        return _json.loads(body, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return None


def refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def whole_number(name: str, value: int, least: int, most: int) -> int:
    """Checks a number on its way to the host, which would trap on it with no word of where it came from."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


def status_code(status: int) -> int:
    return int(whole_number("status", status, 200, 999))
