"""The stand-in against the real thing."""

import json
from typing import Any

import jiter
import pytest
from bulwark._guest.stand_ins import jiter as stand_in

DOCUMENT = {
    "city": 'Zürich "Nord"\n😀',
    "n": [-12.5e-30, 0, 100, True, False, None],
    "in": {"a": [[], {}, [{"b": ""}]]},
}
MALFORMED = [
    b'{"a": x',
    b'{"a" 1',
    b"{1",
    b'{"a": 1 "b"',
    b"[1,]",
    b'{"a": 1,}',
    b'{"a": 1} x',
    b'{"a": "\\q"}',
    b'["\xff"]',
]


def result(module: Any, data: bytes, mode: bool | str) -> object:
    try:
        return module.from_json(data, partial_mode=mode)
    except ValueError:
        return ValueError


@pytest.mark.parametrize("mode", [False, True, "trailing-strings"])
@pytest.mark.parametrize("escaped", [False, True])
def test_every_prefix_reads_the_same(mode: bool | str, escaped: bool) -> None:
    data = json.dumps(DOCUMENT, ensure_ascii=escaped).encode()
    for prefix in (data[:end] for end in range(len(data) + 1)):
        assert result(stand_in, prefix, mode) == result(jiter, prefix, mode), prefix


@pytest.mark.parametrize("data", MALFORMED)
@pytest.mark.parametrize("mode", [False, True])
def test_malformed_text_reads_the_same(data: bytes, mode: bool) -> None:
    assert result(stand_in, data, mode) == result(jiter, data, mode)
