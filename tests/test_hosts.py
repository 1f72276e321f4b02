"""Comments, pull requests and chat messages, against the stand-ins of `hosts.py`."""

import json
import math
import re
import time
from xml.etree import ElementTree

import discord as discord_py
import github as pygithub
import gitlab as python_gitlab
import pytest
import slack_sdk
from checkouts import Checkout, git, isolate
from hosts import BAD_GATEWAY, HANG_UP, SECRET, Discord, GitHub, GitLab, Reply, Slack
from rendering import Rendered
from slack_sdk.http_retry import RateLimitErrorRetryHandler

MARKER = "<!-- bulwark:notes -->"
QUICK, FIX = f"--target bot {Checkout.QUICK}", f"--target bot {Checkout.FIX}"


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


# The stand-ins themselves, as real clients see them.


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


# Comments.


def comment(project, forge, text, code=0, *, flags="--key notes --pull-request 7", env=None):
    (project.folder / "note.md").write_text(text, encoding="utf-8")
    ran = project.run(f"comment note.md {flags}", code, env=forge.env() | (env or {}))
    assert SECRET not in ran.stdout + ran.stderr
    return ran


def said(forge):
    """The comments, without the marker."""
    return [body.removeprefix(MARKER).strip() for body in forge.bodies()]


def test_one_comment_is_kept_for_each_key(project, forge):
    comment(project, forge, "first")
    comment(project, forge, "other", flags="--key notes.2 --pull-request 7")
    comment(project, forge, "**second** é")
    assert forge.bodies()[0].startswith(MARKER)
    assert [body.split("-->")[1].strip() for body in forge.bodies()] == ["**second** é", "other"]


def test_the_comment_is_found_on_the_third_page_among_impostors(project, forge):
    # From either end, since GitLab lists the newest first.
    crowd = [("mallory", f"{MARKER}\nmine"), (forge.me, f"Quoting: {MARKER}"), *[("reed", "+1")] * 210]
    for author, body in [*crowd, (forge.me, f"{MARKER}\nold"), *crowd]:
        forge.add_comment(author, body)
    expected = [text.replace("old", "new") for text in said(forge)]
    comment(project, forge, "new")
    assert said(forge) == expected


def test_a_last_page_that_is_full_ends_the_search(project, forge):
    for _ in range(100):
        forge.add_comment("mallory", f"{MARKER}\nmine")
    comment(project, forge, "ours")
    assert said(forge) == ["mine"] * 100 + ["ours"]
    assert forge.count("GET") <= 3


def test_an_apps_token_trusts_only_a_bot(project, github):
    github.add_comment("mallory", f"{MARKER}\nmine")
    env = {"GITHUB_TOKEN": "", "GH_TOKEN": github.app_token({"pull-requests": "write"})}
    for text in ("first", "second"):
        comment(project, github, text, env=env)
    assert said(github) == ["mine", "second"]


@pytest.mark.parametrize(
    "event", [{"number": 7, "pull_request": {"number": 7}}, {"issue": {"number": 7, "pull_request": {"url": "…"}}}]
)
def test_the_pull_request_comes_from_the_event(project, github, event):
    project.write("event.json", json.dumps(event))
    comment(project, github, "hello", flags="--key notes", env={"GITHUB_EVENT_PATH": "event.json"})
    assert said(github) == ["hello"]


def test_a_forks_pipeline_comments_on_the_parent(project, gitlab):
    env = {"CI_PROJECT_ID": "99", "CI_MERGE_REQUEST_PROJECT_ID": gitlab.PROJECT_ID, "CI_MERGE_REQUEST_IID": "7"}
    comment(project, gitlab, "hello", flags="--key notes", env=env)
    assert said(gitlab) == ["hello"]


@pytest.mark.parametrize("url", ["http://127.0.0.1/acme/shop.git", "git@127.0.0.1:acme/shop.git"])
def test_the_project_comes_from_the_remote(checkout, forge, url):
    checkout.git("remote", "set-url", "origin", url)
    checkout.write("note.md", "hello")
    env = {name: value for name, value in forge.env().items() if name not in ("GITHUB_REPOSITORY", "CI_PROJECT_ID")}
    checkout.run("comment note.md --key notes --pull-request 7", 0, env=env)
    assert said(forge) == ["hello"]


@pytest.mark.parametrize(
    ("kind", "method", "style"),
    [
        (GitHub, "POST", {}),
        (GitHub, "GET", {"status": 429}),
        # This 403 is on /user, where an app's token gets one too.
        (GitHub, "GET", {"primary": True}),
        (GitLab, "POST", {}),
    ],
)
def test_a_rate_limit_is_waited_out(project, kind, method, style):
    with kind() as forge:
        if method == "GET":
            forge.add_comment(forge.me, f"{MARKER}\nold")
        forge.limit(method, 2, **style)
        comment(project, forge, "new")
        assert (said(forge), forge.impatient, forge.pending_limit) == (["new"], [], None)


def test_a_long_rate_limit_is_not_waited_for(project, forge):
    forge.limit("GET", 3000)
    started = time.monotonic()
    comment(project, forge, "hello", 2)
    assert time.monotonic() - started < 30
    assert (forge.comments, forge.impatient) == ([], [])


@pytest.mark.parametrize(("reply", "lands"), [(BAD_GATEWAY, True), (HANG_UP, True), (BAD_GATEWAY, False)])
def test_a_post_that_fails_leaves_one_comment(project, forge, reply, lands):
    forge.fail("POST", reply, lands=lands)
    comment(project, forge, "hello")
    assert said(forge) == ["hello"]


def test_a_server_that_keeps_failing_is_retried_three_times(project, github):
    github.fail("GET", Reply(503, "unavailable", {"retry-after": 0}), times=math.inf)
    assert "503" in comment(project, github, "hello", 2).stderr
    assert len(github.requests) == 4


def test_a_refusal_is_explained_and_not_retried(project, forge):
    weak = forge.app_token({"pull-requests": "read"}) if isinstance(forge, GitHub) else forge.read_only_token
    variable = next(iter(forge.env()))
    assert "403" in comment(project, forge, "hello", 2, env={variable: weak}).stderr
    assert "401" in comment(project, forge, "hello", 2, env={variable: f"old-{SECRET}"}).stderr
    assert "404" in comment(project, forge, "hello", 2, flags="--pull-request 99").stderr
    assert variable in comment(project, forge, "hello", 2, env={variable: ""}).stderr
    assert (forge.count("POST"), forge.comments) == (1, [])


def test_a_token_that_the_server_echoes_is_not_printed(project, forge):
    forge.fail("POST", Reply(400, {"message": f"\x1b[2Jbad token {forge.token}"}))
    assert "\x1b" not in comment(project, forge, "hello", 2).stderr


def test_the_token_does_not_follow_a_redirect_to_another_server(project, forge):
    with type(forge)() as other:
        forge.fail("GET", Reply(307, "", {"location": f"{other.api}/user"}), times=math.inf)
        comment(project, forge, "hello", 2)
        assert not any(SECRET in str(request.headers) for request in other.requests)


@pytest.mark.parametrize("key", ["''", "'a --> b'", "k" * 101])
def test_a_bad_key_is_refused(project, github, key):
    comment(project, github, "hello", 2, flags=f"--key {key} --pull-request 7")
    assert github.requests == []


def test_a_report_past_the_limit_is_cut_at_a_line(project, forge):
    lines = [f"row {number} é🙂 {'x' * 60} end" for number in range(forge.MAX_BODY // 60)]
    comment(project, forge, "\n".join(lines))
    (body,) = forge.bodies()
    kept = [line for line in body.splitlines() if line.startswith("row")]
    assert kept == lines[: len(kept)]
    assert len(body) > forge.MAX_BODY * 0.8
    assert not body.rstrip().endswith("end"), "nothing says that it was cut"


def test_check_and_gate_each_keep_a_comment(checkout, forge):
    checkout.harden()
    checkout.run(f"check --update-baseline {QUICK}", 0)
    checkout.push("Harden RefundBot")
    posting = "--comment --pull-request 7"
    for code in (0, 1):
        checkout.run(f"check --target bot --markdown check.md {posting}", code, env=forge.env())
        checkout.run(f"gate --base main {QUICK} --markdown gate.md {posting}", code, env=forge.env())
        for body, command in zip(forge.bodies(), ["check", "gate"], strict=True):
            assert body.startswith(f"<!-- bulwark:{command}-refundbot -->")
            assert checkout.read(f"{command}.md").strip() in body
        assert ["APPROVED", "BLOCKED"][code] in forge.bodies()[1]
        if code == 0:
            checkout.weaken()
    assert SECRET not in checkout.on_disk()


def test_a_comment_that_cannot_be_posted_is_only_a_warning(checkout, forge):
    forge.fail("POST", forge.FORBIDDEN)
    ran = checkout.run(f"gate --base main {QUICK} --json --comment --pull-request 7", 0, env=forge.env())
    assert json.loads(ran.stdout)["verdict"] == "APPROVED"
    assert re.search(r"(?i)warning.*403", ran.stderr)


# `fix --apply` and `--pr`.


def state(checkout):
    """All that a user could see change."""
    files = {
        path: path.read_bytes()
        for path in checkout.folder.rglob("*")
        if path.is_file() and not {".git", ".bulwark"} & set(path.parts)
    }
    asked = ["status --porcelain=v2 --branch", "ls-files --stage", "stash list", "worktree list", "reflog"]
    return files, [checkout.git(*question.split()) for question in asked]


def test_apply_leaves_a_dirty_checkout_untouched(checkout, tmp_path):
    checkout.write("staged.txt", "staged")
    checkout.git("add", "staged.txt")
    checkout.write("staged.txt", "and edited")
    checkout.write("untracked.txt", "untracked")
    checkout.replace("fragile on purpose", "fragile, and being edited")
    for name in ("pre-commit", "commit-msg", "post-commit", "post-checkout", "reference-transaction"):
        hook = checkout.folder / ".git" / "hooks" / name
        hook.parent.mkdir(exist_ok=True)
        hook.write_text(f"#!/bin/sh\necho {name} >>'{tmp_path}/hooks-ran'\n")
        hook.chmod(0o755)
    before = state(checkout)

    ran = checkout.run(f"fix --apply --json {FIX}", 0)
    shipped = json.loads(ran.stdout)["shipped"]
    assert state(checkout) == before
    assert not (tmp_path / "hooks-ran").exists()
    assert "uncommitted" in ran.stderr
    assert re.fullmatch(r"bulwark/fix-refundbot-\w+", shipped["branch"])
    assert shipped["pull_request"] is None
    assert checkout.git("rev-parse", shipped["branch"], f"{shipped['branch']}^").split() == [
        shipped["commit"],
        checkout.git("rev-parse", "HEAD"),
    ]
    assert git(checkout.remote, "branch", "--format=%(refname:short)") == "main"

    git(tmp_path, "clone", "--quiet", "--branch", shipped["branch"], checkout.folder, "clone")
    changed = git(tmp_path / "clone", "diff", "--name-only", "HEAD^").splitlines()
    assert {name.split("/")[1] for name in changed} == {"bulwark.toml", "bulwark-proof.json", "regressions"}
    assert "being edited" not in (tmp_path / "clone/bot/bulwark.toml").read_text()
    assert checkout.json("check --target ../clone/bot", 0)["tests"]


def test_a_fix_that_is_not_proven_is_not_shipped(checkout, github):
    checkout.replace("<= 200", "<= -1")
    checkout.push("Add a rule that nothing can keep")
    assert checkout.json(f"fix --pr {FIX}", 1, env=github.env()).get("shipped") is None
    assert (checkout.git("branch", "--list", "bulwark/*"), github.opened()) == ("", [])


def test_pr_run_twice_opens_one_request(checkout, forge):
    forge.remote = checkout.remote
    checkout.git("switch", "--quiet", "--create", "work/a&b")
    checkout.push("Work")
    before = state(checkout)
    first = checkout.json(f"fix --pr {FIX}", 0, env=forge.env())["shipped"]
    assert state(checkout) == before
    # As in CI, where nothing of the first run is left, and the clock has moved on.
    checkout.git("branch", "--delete", "--force", first["branch"])
    checkout.git("update-ref", "-d", f"refs/remotes/origin/{first['branch']}")
    time.sleep(1)
    second = checkout.json(f"fix --pr {FIX}", 0, env=forge.env())["shipped"]
    third = checkout.json(f"fix --pr {FIX}", 0, env=forge.env())["shipped"]

    ((source, target, body, link),) = forge.opened()
    assert first == second == third
    assert (source, target, link) == (first["branch"], "work/a&b", first["pull_request"])
    assert git(checkout.remote, "rev-parse", source) == first["commit"]
    assert "rate-limit" in Rendered(body).prose + Rendered(body).code
    assert SECRET not in checkout.on_disk()


def test_a_request_that_lands_and_then_fails_is_found(checkout, forge):
    forge.remote = checkout.remote
    checkout.git("remote", "rename", "origin", "upstream")
    checkout.git("switch", "--quiet", "--detach")
    forge.fail("POST", BAD_GATEWAY, lands=True)
    shipped = checkout.json(f"fix --pr --remote upstream --pr-base main {FIX}", 0, env=forge.env())["shipped"]
    assert [(into, link) for _, into, _, link in forge.opened()] == [("main", shipped["pull_request"])]
    assert forge.count("POST") == 1


def test_a_request_that_a_rival_opens_first_is_used(checkout, forge):
    link = checkout.json(f"fix --pr {FIX}", 0, env=forge.env())["shipped"]["pull_request"]
    answer = forge.list_pulls

    def empty_until_the_second_post(request):
        return answer(request) if forge.count("POST") > 1 else Reply(200, [])

    forge.list_pulls = empty_until_the_second_post
    assert checkout.json(f"fix --pr {FIX}", 0, env=forge.env())["shipped"]["pull_request"] == link
    assert (forge.count("POST"), len(forge.opened())) == (2, 1)


def runs(checkout):
    return list(checkout.folder.glob(".bulwark/runs/*"))


def test_pr_checks_what_it_needs_before_the_first_trial(checkout, github):
    assert "TOKEN" in checkout.run(f"fix --pr {FIX}", 2, env=github.env() | {"GITHUB_TOKEN": ""}).stderr
    assert "nowhere" in checkout.run(f"fix --pr --remote nowhere {FIX}", 2, env=github.env()).stderr
    checkout.git("switch", "--quiet", "--detach")
    assert "--pr-base" in checkout.run(f"fix --pr {FIX}", 2, env=github.env()).stderr
    assert runs(checkout) == []


@pytest.mark.parametrize("refuser", ["remote", "api"])
def test_the_run_is_saved_if_shipping_fails(checkout, github, refuser):
    if refuser == "api":
        github.fail("POST", Reply(403, {"message": "GitHub Actions is not permitted to create pull requests."}))
    else:
        (checkout.remote / "hooks").mkdir(exist_ok=True)
        hook = checkout.remote / "hooks" / "pre-receive"
        hook.write_text("#!/bin/sh\necho That is not permitted. >&2\nexit 1\n")
        hook.chmod(0o755)
    before = state(checkout)
    assert "not permitted" in checkout.run(f"fix --pr {FIX}", 2, env=github.env()).stderr
    assert [(run / "fix.patch").is_file() for run in runs(checkout)] == [True]
    assert (state(checkout), github.opened()) == (before, [])


# Slack and Discord.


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
        for run in runs(checkout):
            text = text.replace(run.name, "RUN")
        return text

    assert [shape(printed["slack"]), shape(printed["discord"])] == [*map(shape, slack.messages + discord.messages)]


def test_notify_needs_a_webhook(checkout):
    ran = checkout.run(f"chaos {QUICK} --notify", 2, env={"SLACK_WEBHOOK_URL": ""})
    assert "SLACK_WEBHOOK_URL" in ran.stderr
    assert runs(checkout) == []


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


# Hostile text.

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
