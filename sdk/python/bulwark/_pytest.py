"""The pytest plugin: `assert_survives` as a fixture, with its trials and seed on the command line."""

import functools
from collections.abc import Callable
from typing import Any

import pytest

from bulwark.testing import assert_survives


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bulwark")
    group.addoption("--bulwark-trials", type=int, metavar="N", help="trials for each fault, unless a test says")
    group.addoption("--bulwark-seed", type=int, metavar="S", help="the seed of each run, unless a test says")


@pytest.fixture(name="assert_survives")
def assert_survives_fixture(pytestconfig: pytest.Config) -> Callable[..., dict[str, Any]]:
    """Runs `bulwark chaos`, and fails the test with the command that replays each failure."""
    trials, seed = pytestconfig.getoption("bulwark_trials"), pytestconfig.getoption("bulwark_seed")
    return functools.partial(assert_survives, trials=trials, seed=seed)
