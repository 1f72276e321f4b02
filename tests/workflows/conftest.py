"""A checkout, and stand-ins for the hosts that the CI templates talk to."""

import pytest

from support.git_checkout import Checkout, isolate
from support.mock_ci_hosts import GitHub, GitLab
from support.mock_hosts import Discord, Slack


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    isolate(monkeypatch)
    yield Checkout(tmp_path)
    assert not list(tmp_path.rglob("parsed"))


def serving(kind):
    @pytest.fixture
    def fixture():
        with kind() as host:
            yield host

    return fixture


github, gitlab, slack, discord = map(serving, [GitHub, GitLab, Slack, Discord])
