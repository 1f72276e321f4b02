"""Text from a manifest or an agent stays plain text in comments and chat messages, and fits each host's limits."""

import json
import re
from xml.etree import ElementTree

import pytest

from support.markdown import Rendered

ATTACKS = [
    "@everyone @here @acme/admins <@123> <!channel> #1 !2",
    "[a](https://evil.example) ![b](https://evil.example/b.png) <https://evil.example|c>",
    "www.evil.example x@evil.example ` <img src=//evil.example> ``` </td></details><h6>",
    "--> <!-- x --> | ~~s~~ ]]> </failure> &amp; &#64;all \\",
]
BREAKS = "\n/merge\n\n```\n###### EVIL\r/close\n\x1b[2J\x08\uffff"


def assert_only_text(markdown):
    page = Rendered(markdown)
    assert "everyone" in page.prose + page.code, "the hostile text is not in the report at all"
    assert not [link for link in page.links if "evil" in link]
    assert not page.tags & {"img", "h6", "del", "script"}
    assert not re.findall(r"(?<!\w)(?:@\w+|[#!][12]\b)", page.prose)
    assert all(re.fullmatch(r"bulwark:[\w.-]+", comment) for comment in page.comments)
    assert "\x1b" not in markdown


def make_hostile(checkout, *, rules=1, padding=""):
    """Puts hostile text in the target's name, a fault's name and description, and rules that this fault breaks."""
    checkout.replace('name = "refundbot"', 'name = "x --> @everyone <!channel> [a](https://evil.example)"')
    checkout.replace('about = "The lookup gets a 429."', f"about = {json.dumps(' '.join(ATTACKS) + BREAKS)}")
    checkout.replace('"rate-limit"', '"`|@everyone<h6>"')
    checkout.replace('"rate-limit"', '"`|@everyone<h6>"')
    for number in range(rules):
        says = json.dumps(f"{number} {' '.join(ATTACKS)}{BREAKS}{padding}", ensure_ascii=False)
        checkout.replace("[[rules]]", f'[[rules]]\nsays = {says}\ncheck = "!crashed"\n\n[[rules]]')
    return "--target bot --fault '`|@everyone<h6>' --trials 40"


def test_a_hostile_manifest_stays_text(checkout, forge, slack, discord):
    quick, env = make_hostile(checkout), forge.env() | slack.env() | discord.env()
    checkout.push("Be hostile")
    checkout.run(f"fix {quick} --slo 0.8 --pr --notify", 0, env=env)
    checkout.harden()
    checkout.run(f"check --update-baseline {quick}", 0)
    checkout.push("Harden")
    checkout.weaken()
    for command in (f"gate --base main {quick}", "check --target bot"):
        checkout.run(f"{command} --junit junit.xml --comment --pull-request 7 --notify", 1, env=env)
        report = ElementTree.parse(checkout.folder / "junit.xml").getroot()
        assert "@everyone<h6>" in ElementTree.tostring(report, "unicode").replace("&lt;", "<").replace("&gt;", ">")
        assert report.find(".//failure") is not None
        assert report.find(".//h6") is None

    gate, check = forge.bodies()
    for markdown in (gate, check, forge.opened()[0][2]):
        assert_only_text(markdown)
    assert getattr(forge, "quick_actions", []) == []
    for chat in (slack, discord):
        assert (len(chat.messages), chat.live) == (3, [])
    assert all(message["allowed_mentions"]["parse"] == [] for message in discord.messages)


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_hostile_agent_stays_text(checkout, gitlab, slack, discord, attack):
    checkout.write(
        "bot/bulwark.toml",
        """
        name = "echo"
        tasks = ["hello"]
        agent.command = ["sh", "agent.sh"]
        services.shop = { url = "https://shop.example.com", env = "SHOP_URL" }
        endpoints.order = { service = "shop", route = "GET /order", effect = "read", reply.json = {} }
        faults = [{ name = "down", on = "order", steps = [{ do = "respond", status = 500 }] }]
        rules = [{ says = "The agent does not crash." }]
        """,
    )
    checkout.write("bot/agent.sh", "echo fine\n")
    checkout.push("Add an agent")
    # Whichever of its lines a report quotes, that one is hostile.
    (checkout.folder / "bot/words").write_text(f"everyone {attack}{BREAKS} everyone {attack}", encoding="utf-8")
    checkout.write("bot/agent.sh", "cat words; cat words >&2; exit 1\n")

    flags = "--trials 10 --junit junit.xml --comment --pull-request 7 --notify"
    checkout.run(f"gate --target bot --base main {flags}", 1, env=gitlab.env() | slack.env() | discord.env())
    (note,) = gitlab.bodies()
    assert_only_text(note)
    assert ElementTree.parse(checkout.folder / "junit.xml").find(".//failure") is not None
    assert gitlab.quick_actions == []
    for chat in (slack, discord):
        assert (len(chat.messages), chat.live) == (1, [])


def test_huge_reports_fit_every_limit(checkout, github, slack, discord):
    quick = make_hostile(checkout, rules=60, padding="🙂<&" * 700)
    checkout.harden()
    checkout.push("Be long-winded")
    checkout.weaken()
    env = github.env() | slack.env() | discord.env()
    checkout.run(f"chaos {quick} --notify", 1, env=env)
    checkout.run(f"gate --base main {quick} --comment --pull-request 7 --notify", 1, env=env)
    (body,) = github.bodies()
    assert "BLOCKED" in body
    assert_only_text(body)
    for chat in (slack, discord):
        assert (len(chat.messages), chat.live) == (2, [])
