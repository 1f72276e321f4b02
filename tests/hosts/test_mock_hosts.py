"""The stand-ins of `support/mock_hosts.py`, as the real clients of each host see them."""

import discord as discord_py
import github as pygithub
import gitlab as python_gitlab
import pytest
import slack_sdk
from slack_sdk.http_retry import RateLimitErrorRetryHandler


def test_pygithub_takes_the_stand_in_for_github(github):
    def client(token):
        auth = pygithub.Auth.Token(token)
        pace = {"seconds_between_requests": None, "seconds_between_writes": None}
        return pygithub.Github(auth=auth, base_url=github.api, per_page=500, retry=None, lazy=True, **pace)

    for number in range(250):
        github.add_comment("reed", str(number))
    repository = client(github.token).get_repo("acme/shop")
    issue = repository.get_issue(7)
    assert [comment.body for comment in issue.get_comments()] == github.bodies()
    assert github.count("GET") == 3
    issue.create_comment("first").edit("é" * 65_536)
    assert github.bodies()[-1] == "é" * 65_536
    assert repository.get_collaborator_permission("max") == "write"

    opened = repository.create_pull("main", "fix", title="Fix")
    assert [pull.number for pull in repository.get_pulls(state="open", head="acme:fix")] == [opened.number]
    app = client(github.app_token({}))
    for refused, status, says in [
        (lambda: issue.create_comment("x" * 65_537), 422, "too long"),
        (lambda: repository.create_pull("main", "fix", title="Fix"), 422, "already exists"),
        (lambda: app.get_user().login, 403, "integration"),
        (lambda: app.get_repo("acme/shop").get_issue(7).create_comment("hello"), 403, "integration"),
    ]:
        with pytest.raises(pygithub.GithubException, match=says) as error:
            refused()
        assert error.value.status == status

    with pytest.raises(pygithub.BadCredentialsException):
        client("wrong").get_repo("acme/shop").get_issue(7).create_comment("hello")
    for primary in (True, False):
        github.limit("POST", 0, primary=primary)
        with pytest.raises(pygithub.RateLimitExceededException):
            issue.create_comment("hello")


def test_python_gitlab_takes_the_stand_in_for_gitlab(gitlab):
    client = python_gitlab.Gitlab(gitlab.origin, private_token=gitlab.token)
    client.auth()
    assert client.user.username == gitlab.me
    for number in range(250):
        gitlab.add_comment("reed", str(number))
    requests = client.projects.get("acme/shop", lazy=True).mergerequests
    notes = requests.get(7, lazy=True).notes
    listing = notes.list(iterator=True, per_page=500)
    assert (listing.total_pages, listing.next_page) == (3, 2)
    assert [note.body for note in listing] == gitlab.bodies()[::-1]

    gitlab.limit("POST", 1)
    note = notes.create({"body": "first"})
    note.body = "second\n/merge\n```\n/close\n```"
    note.save()
    assert (gitlab.count("POST"), gitlab.impatient, gitlab.quick_actions) == (2, [], ["/merge"])

    fields = {"source_branch": "fix", "target_branch": "main", "title": "Fix"}
    opened = requests.create(fields)
    assert [found.iid for found in requests.list(source_branch="fix", state="opened")] == [opened.iid]
    with pytest.raises(python_gitlab.GitlabCreateError, match="409"):
        requests.create(fields)
    with pytest.raises(python_gitlab.GitlabCreateError, match="too long"):
        notes.create({"body": "x" * 1_000_001})


def test_slack_sdk_takes_the_stand_in_for_slack(slack):
    def section(length):
        return {"type": "section", "text": {"type": "plain_text", "text": "x" * length}}

    client = slack_sdk.WebhookClient(slack.url, retry_handlers=[RateLimitErrorRetryHandler()])
    slack.limit("POST", 1)
    assert client.send(text="<!channel>", blocks=[section(3000)] * 50).body == "ok"
    assert (slack.count("POST"), slack.impatient, slack.live) == (2, [], ["<!channel>"])
    for blocks in ([section(3001)], [section(0)], [section(1)] * 51):
        refused = client.send_dict({"blocks": blocks})
        assert (refused.status_code, refused.body) == (400, "invalid_blocks")
    assert client.send_dict({"text": ""}).body == "no_text"


def test_discord_py_takes_the_stand_in_for_discord(discord, monkeypatch):
    monkeypatch.setattr(discord_py.http.Route, "BASE", f"{discord.origin}/api/v10")
    number, token = discord.url.split("/")[-2:]
    webhook = discord_py.SyncWebhook.partial(int(number), token)
    discord.limit("POST", 0.3)
    webhook.send("@everyone", allowed_mentions=discord_py.AllowedMentions.none())
    assert (discord.count("POST"), discord.live) == (2, [])
    webhook.send("@everyone", embed=discord_py.Embed(description="x" * 4096))
    assert discord.live == ["@everyone"]
    for lengths in ([4097], [3000, 3001]):
        with pytest.raises(discord_py.HTTPException, match="50035"):
            webhook.send(embeds=[discord_py.Embed(description="x" * length) for length in lengths])
