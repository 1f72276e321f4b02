"""The collectors that receive traces. No trace goes to one that the environment names."""

import os

import pytest

from support.traces import (
    Collector,
    Neatlogs,
)


@pytest.fixture(scope="module", autouse=True)
def no_other_collector():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OTEL_", "NEATLOGS_", "PHOENIX_", "TRACEPARENT"))]:
            patch.delenv(name)
        yield


@pytest.fixture
def collector():
    with Collector() as server:
        yield server


@pytest.fixture
def neatlogs():
    with Neatlogs() as server:
        yield server
