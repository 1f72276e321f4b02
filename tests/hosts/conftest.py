"""A git checkout, and stand-ins for GitHub, GitLab, Slack and Discord."""

import pytest

from support.git_checkout import Checkout, isolate
from support.mock_hosts import Discord, GitHub, GitLab, Slack


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    isolate(monkeypatch)


@pytest.fixture
def checkout(tmp_path, isolated):
    return Checkout(tmp_path)


def serving(*kinds):
    @pytest.fixture(params=kinds)
    def fixture(request):
        with request.param() as host:
            yield host

    return fixture


github, gitlab, forge = serving(GitHub), serving(GitLab), serving(GitHub, GitLab)
slack, discord, chat = serving(Slack), serving(Discord), serving(Slack, Discord)
