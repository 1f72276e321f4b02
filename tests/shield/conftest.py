"""The servers that shield stands in front of."""

import runpy

import pytest

from support.project import STAND_INS
from support.shield import (
    PROXIED_HOST,
    Service,
)


@pytest.fixture
def shop():
    with Service() as service:
        yield service


@pytest.fixture
def stranger():
    """A server that no target declares."""
    with Service(PROXIED_HOST) as service:
        yield service


@pytest.fixture
def authority(tmp_path):
    return runpy.run_path(str(STAND_INS))["Authority"](tmp_path)


@pytest.fixture
def secure_shop(authority):
    with Service(PROXIED_HOST, authority.context(PROXIED_HOST)) as service:
        yield service
