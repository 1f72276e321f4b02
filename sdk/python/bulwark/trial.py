"""Recorded choices and notes, for backends and layers.

Draw anything that can change a verdict here, with the uneventful option first. These draws are recorded, shrunk
towards the first option, and keyed by label, so that a retry elsewhere does not shift them.
Outside a trial every choice is the first that can happen, unless a test has it `scripted`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

__all__ = ["Script", "chance", "choose", "fires", "note", "pick", "scripted"]

T = TypeVar("T")
FIRES = "fires"


class Host(Protocol):
    def choose(self, label: str, weights: list[float]) -> int: ...

    def note(self, text: str) -> None: ...


class Script:
    """Stands for the trial in a unit test."""

    def __init__(self, choices: Mapping[str, int | Sequence[int]]) -> None:
        self.notes: list[str] = []
        self._always = {label: index for label, index in choices.items() if isinstance(index, int)}
        self._in_turn = {label: iter(indices) for label, indices in choices.items() if not isinstance(indices, int)}

    def choose(self, label: str, weights: list[float]) -> int:
        index = next(self._in_turn[label], None) if label in self._in_turn else self._always.get(label)
        if index is None:
            return _uneventful(weights)
        if not 0 <= index < len(weights):
            raise ValueError(f"the choice {label!r} has {len(weights)} options, and the script asks for index {index}")
        return int(index)

    def note(self, text: str) -> None:
        self.notes.append(text)


_host: Host | None = None


def choose(label: str, weights: Sequence[float]) -> int:
    """An index, with probability in proportion to its weight."""
    checked = checked_weights(label, weights)
    return _host.choose(label, checked) if _host else _uneventful(checked)


def chance(label: str, probability: float) -> bool:
    """True with the given probability. False is the uneventful answer."""
    return choose(label, odds(label, probability)) == 1


def pick(label: str, options: Sequence[T]) -> T:
    """One of `options`, each as likely as the others."""
    return options[choose(label, [1.0] * len(options))]


def fires(rate: float) -> bool:
    """Whether a fault strikes this trial, or its task. `bulwark explore` steers this draw."""
    return chance(FIRES, rate)


def note(text: str) -> None:
    """Adds a line to the trial's timeline."""
    if _host:
        _host.note(str(text))


@contextmanager
def scripted(choices: Mapping[str, int | Sequence[int]] | None = None) -> Iterator[Script]:
    """For unit tests: gives each label an index (True, for a `chance`), or a list of them to use in turn."""
    script = Script(choices or {})
    before = attach(script)
    try:
        yield script
    finally:
        attach(before)


def attach(host: Host | None) -> Host | None:
    """Has `host` make the choices, and returns the one that did."""
    global _host
    before, _host = _host, host
    return before


def odds(label: str, probability: float) -> list[float]:
    if not 0 <= probability <= 1:
        raise ValueError(f"the probability of {label!r} must be from 0 to 1, not {probability}")
    return [1.0 - probability, probability]


def checked_weights(label: str, weights: Sequence[float]) -> list[float]:
    checked = [float(weight) for weight in weights]
    if not (any(checked) and all(math.isfinite(weight) and weight >= 0 for weight in checked)):
        raise ValueError(f"the choice {label!r} needs weights that are finite, not negative and not all zero")
    return checked


def _uneventful(weights: list[float]) -> int:
    return next(index for index, weight in enumerate(weights) if weight > 0)
