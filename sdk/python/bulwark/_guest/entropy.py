"""Keeps the build's random numbers out of trials."""

import functools
import random
import weakref
from typing import Any

_unseeded: "weakref.WeakKeyDictionary[random.Random, None]" = weakref.WeakKeyDictionary()
_seed = random.Random.seed


def watch() -> None:
    """Notes each generator that a dependency seeds from the system as it is imported."""

    @functools.wraps(_seed)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            _unseeded[self] = None
        else:
            _unseeded.pop(self, None)
        _seed(self, a, version)

    random.Random.seed = seed  # type: ignore[method-assign]


def reseed() -> None:
    """Seeds those again, from the trial. componentize-py has done so for the `random` module's own."""
    random.Random.seed = _seed  # type: ignore[method-assign]
    for generator in list(_unseeded):
        generator.seed()
