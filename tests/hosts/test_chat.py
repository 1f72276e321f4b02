"""Messages to Slack and Discord, against stand-ins for both."""

import json
import re

import pytest

from support.git_checkout import FIX, QUICK
from support.mock_hosts import SECRET


@pytest.mark.parametrize(
    ("command", "code"),
    [(f"chaos {QUICK}", 1), (f"fix {FIX}", 0), (f"gate --base main {QUICK}", 0), ("check --target bot", 0)],
)
def test_both_chats_get_a_summary(checkout, slack, discord, command, code):
    if command.startswith("check"):
        checkout.write("bot/resilience-baseline.json", checkout.run(f"chaos --json {QUICK}", 1).stdout)
    checkout.run(f"{command} --notify", code, env=slack.env() | discord.env())
    for chat in (slack, discord):
        (message,) = chat.messages
        assert "refundbot" in json.dumps(message)
    assert SECRET not in checkout.on_disk()


def test_a_dry_run_prints_both_messages_and_sends_nothing(checkout, slack, discord):
    for env in ({}, slack.env() | discord.env()):
        ran = checkout.run(f"chaos {QUICK} --json --dry-run-notify", 1, env=env)
        assert json.loads(ran.stdout)["target"] == "refundbot"
        printed = {name: json.loads(text) for name, text in re.findall(r"(?m)^(slack|discord): (.*)$", ran.stderr)}
        assert slack.requests == discord.requests == []
    checkout.run(f"chaos {QUICK} --notify", 1, env=env)

    def shape(message):
        """Without the run's name, which has a time and a random part."""
        text = json.dumps(message)
        for run in checkout.run_folders():
            text = text.replace(run.name, "RUN")
        return text

    assert [shape(printed["slack"]), shape(printed["discord"])] == [*map(shape, slack.messages + discord.messages)]


def test_notify_needs_a_webhook(checkout):
    ran = checkout.run(f"chaos {QUICK} --notify", 2, env={"SLACK_WEBHOOK_URL": ""})
    assert "SLACK_WEBHOOK_URL" in ran.stderr
    assert checkout.run_folders() == []


def test_a_chats_rate_limit_is_waited_out(checkout, chat):
    chat.limit("POST", 1.4)
    checkout.run(f"chaos {QUICK} --notify", 1, env=chat.env())
    assert (chat.count("POST"), len(chat.messages), chat.impatient) == (2, 1, [])


@pytest.mark.parametrize("trouble", ["down", "deleted"])
def test_a_chat_in_trouble_is_a_warning_and_spares_the_other(checkout, slack, discord, trouble):
    if trouble == "down":
        slack.stop()
    else:
        slack.url += "-deleted"
    ran = checkout.run(f"gate --base main {QUICK} --notify", 0, env=slack.env() | discord.env())
    assert re.search(r"(?i)warning.*slack", ran.stderr)
    assert (slack.messages, len(discord.messages)) == ([], 1)
    assert trouble == "down" or ("no_service" in ran.stderr and slack.count("POST") == 1)


def test_a_webhook_that_is_no_url_is_not_printed(checkout):
    ran = checkout.run(f"chaos {QUICK} --notify", 2, env={"DISCORD_WEBHOOK_URL": f"webhooks/1/{SECRET}"})
    assert "DISCORD_WEBHOOK_URL" in ran.stderr
