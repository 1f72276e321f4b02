from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import pytest
from bulwark._config import ConfigError, parse, schema


class Then(Enum):
    FAIL = "fail"
    STOP = "stop"


@dataclass
class Step:
    ms: int

    def __post_init__(self) -> None:
        if self.ms % 10:
            raise ConfigError("/ms", "must be round")


@dataclass
class Settings:
    name: str
    rate: float = field(default=0.5, metadata={"minimum": 0, "maximum": 1, "description": "How often."})
    then: Then = Then.FAIL
    version: Literal[1, 2] = 1
    steps: tuple[Step, ...] = ()
    last: Step | None = None
    headers: dict[str, str] = field(default_factory=dict)
    state: set[str] = field(init=False, default_factory=set)


def test_a_table_becomes_the_dataclass() -> None:
    parsed = parse(Settings, {"name": "a", "rate": 1, "then": "stop", "steps": [{"ms": 10}], "last": {"ms": 20}})
    assert parsed == Settings("a", 1, Then.STOP, steps=(Step(10),), last=Step(20))


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ({"rat": 1}, "with/rat: unknown key `rat`; did you mean `rate`?"),
        ({"rate": True}, "with/rate: expected a number, found true"),
        ({"rate": 2}, "with/rate: must be at most 1, not 2"),
        ({"then": "go"}, 'with/then: expected one of "fail", "stop", found "go"'),
        ({"version": True}, "with/version: expected one of 1, 2, found true"),
        ({"steps": [{"ms": 10}, {}]}, "with/steps/1: missing key `ms`"),
        ({"steps": [{"ms": 15}]}, "with/steps/0/ms: must be round"),
        ({"last": {"ms": 1.5}}, "with/last/ms: expected a whole number, found 1.5"),
        ({"last": []}, "with/last: expected a table, found a list"),
        ({"headers": {"a/b": 1}}, "with/headers/a~1b: expected a string, found 1"),
    ],
)
def test_a_mistake_has_its_pointer(table: dict[str, Any], error: str) -> None:
    with pytest.raises(ConfigError) as raised:
        parse(Settings, {"name": "a"} | table)
    assert str(raised.value) == error


def test_the_schema_says_what_parsing_takes() -> None:
    described = schema(Settings)
    assert (described["required"], described["additionalProperties"]) == (["name"], False)
    properties = described["properties"]
    assert "state" not in properties
    assert properties["rate"] == {
        "type": "number",
        "description": "How often.",
        "minimum": 0,
        "maximum": 1,
        "default": 0.5,
    }
    assert properties["then"] == {"enum": ["fail", "stop"], "default": "fail"}
    assert properties["last"]["anyOf"] == [properties["steps"]["items"], {"type": "null"}]


def test_a_plain_class_has_no_settings() -> None:
    with pytest.raises(ConfigError, match="fields of a dataclass"):
        parse(object, {"rate": 1})


def test_a_type_that_a_table_cannot_hold_is_named() -> None:
    @dataclass
    class Odd:
        data: bytes

    with pytest.raises(TypeError, match="Odd has a setting of the type <class 'bytes'>"):
        schema(Odd)
