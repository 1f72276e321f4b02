"""`jiter.from_json`, with which the model SDKs read a tool call's arguments while they are still arriving."""

import json
import re
from typing import Any

from bulwark._messages import refuse_constant

_SPACE = re.compile(r"[ \t\n\r]*")
# Scalars that the text ends in the middle of. The group leaves out half an escape, or half a surrogate pair.
_CUT_STRING = re.compile(
    r'("(?:[^"\\\x00-\x1f]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u[dD][89abAB]\w\w\\u\w{4})*)'
    r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?"
)
_CUT_NUMBER = re.compile(r"-|-?(?:0|[1-9]\d*)(?:\.|(?:\.\d+)?[eE][-+]?)")
_WORDS = ("true", "false", "null")


class _Cut(ValueError):
    def __init__(self) -> None:
        super().__init__("EOF while parsing a value")


def from_json(
    json_data: bytes, /, *, allow_inf_nan: bool = True, partial_mode: bool | str = False, cache_mode: object = None
) -> Any:
    decoder = json.JSONDecoder(parse_constant=None if allow_inf_nan else refuse_constant)
    try:
        if partial_mode in (False, "off"):
            return decoder.decode(json_data.decode())
        text = _whole_characters(json_data)
        return _Partial(text, decoder, partial_mode == "trailing-strings").value()
    except RecursionError:
        raise ValueError("recursion limit exceeded") from None


def _whole_characters(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if error.end < len(data):
            raise
        return data[: error.start].decode()


class _Partial:
    """Reads as much as is whole. Containers that are cut short keep the members that they have."""

    def __init__(self, text: str, decoder: json.JSONDecoder, trailing_strings: bool) -> None:
        self._text, self._decoder, self._trailing_strings = text, decoder, trailing_strings
        self._at = 0

    def value(self) -> Any:
        first = self._peek()
        if first in "{[":
            return self._container(first)
        if first == '"' and (cut := _CUT_STRING.fullmatch(self._text, self._at)):
            self._at = len(self._text)
            if self._trailing_strings:
                return self._decoder.decode(cut[1] + '"')
            raise _Cut
        rest = self._text[self._at : self._at + 5]
        if _CUT_NUMBER.fullmatch(self._text, self._at) or any(w != rest and w.startswith(rest) for w in _WORDS):
            self._at = len(self._text)
            raise _Cut
        value, self._at = self._decoder.raw_decode(self._text, self._at)
        return value

    def _container(self, opening: str) -> Any:
        members: Any = {} if opening == "{" else []
        closing = "}" if opening == "{" else "]"
        self._at += 1
        try:
            while not self._take(closing):
                if members and not self._take(","):
                    raise json.JSONDecodeError(f"expected `,` or `{closing}`", self._text, self._at)
                if opening == "[":
                    members.append(self.value())
                else:
                    key = self._key()
                    members[key] = self.value()
        except _Cut:
            pass
        return members

    def _key(self) -> Any:
        if self._peek() != '"':
            raise json.JSONDecodeError("key must be a string", self._text, self._at)
        key = self.value()
        if not self._take(":"):
            raise json.JSONDecodeError("expected `:`", self._text, self._at)
        return key

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _peek(self) -> str:
        space = _SPACE.match(self._text, self._at)
        self._at = space.end() if space else self._at
        if self._at == len(self._text):
            raise _Cut
        return self._text[self._at]
