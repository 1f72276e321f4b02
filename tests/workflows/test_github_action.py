"""The GitHub Action and the workflow that posts its report, against a stand-in for GitHub."""

import json
import os
import re
import shutil
from xml.etree import ElementTree

import pytest

from support.git_checkout import Checkout, git
from support.github_runner import Job, assert_kept_apart, noting_install, play
from support.markdown import Rendered
from support.mock_ci_hosts import GitHub
from support.mock_hosts import BAD_GATEWAY, SECRET
from support.workflow_files import HEAD, SHELL, WORDS, printed, regress, script


def pull_request(base, repository=GitHub.PROJECT):
    head = {"repo": repository and {"full_name": repository}}
    return {"pull_request": {"number": 7, "base": {"sha": base}, "head": head}}


def act(checkout, github, event, code, inputs=None, *, on="pull_request", env=None):
    job = Job(checkout, github, on, event, env=env)
    job.folder = checkout.folder
    job.use({"target": "bot", "args": Checkout.QUICK, "program": shutil.which("bulwark")} | (inputs or {}))
    assert job.code == code, job.log
    return job


HANDED = "bulwark-report-x"


def report(checkout, github, artifacts, *chats, code=0, **changes):
    """The run that left these artifacts ends, and sets off the workflow that posts them."""
    github.pulls[0]["head"]["sha"] = HEAD
    run = {"id": 1, "head_sha": HEAD, "html_url": f"{github.origin}/runs/1", "conclusion": "failure"}
    run |= dict.fromkeys(["repository", "head_repository"], github.repository)
    run |= {"pull_requests": github.pulls[:1]} | changes
    secrets = {name: url for chat in chats for name, url in chat.env().items()}
    jobs = play(
        "bulwark-report", checkout, github, "workflow_run", {"workflow_run": run}, secrets=secrets, artifacts=artifacts
    )
    assert jobs["report"].code == code, jobs["report"].log
    return jobs["report"]


def handed(markdown="A report", *, key="gate-x", request="7", chat=""):
    return {HANDED: {f"{key}.md": markdown.encode(), f"{key}.request": request.encode(), f"{key}.chat": chat.encode()}}


def test_the_gate_has_no_token_and_another_workflow_keeps_one_comment(checkout, github, slack, discord, tmp_path):
    event, inputs = pull_request(regress(checkout)), {"target": "bot", "args": Checkout.QUICK}
    options = {"inputs": inputs, "secrets": slack.env(), "installing": noting_install(tmp_path / "theirs")}
    job = play("bulwark", checkout, github, "pull_request", event, **options)["gate"]
    assert (job.code, job.outputs["exit-code"], github.requests, slack.requests) == (1, "1", [], []), job.log
    assert ElementTree.parse(job.outputs["junit"]).find(".//failure") is not None
    assert "slack: {" not in job.log

    assert_kept_apart([job, report(checkout, github, job.artifacts, slack, discord)])
    assert SECRET not in (tmp_path / "theirs/seen").read_text()
    shown = [*github.bodies(), job.summary(), json.dumps(slack.messages), json.dumps(discord.messages)]
    assert ["BLOCKED" in text for text in shown] == [True] * 4
    assert HEAD in github.bodies()[0] and github.bodies()[0].endswith(job.summary())

    checkout.harden()
    report(checkout, github, act(checkout, github, event, 0).artifacts)
    (body,) = github.bodies()
    assert "APPROVED" in body


def test_the_messages_are_those_of_notify(checkout, github, slack, discord):
    base = regress(checkout)
    checkout.run(f"gate --target bot --base {base} --notify {Checkout.QUICK}", 1, env=slack.env() | discord.env())
    report(checkout, github, act(checkout, github, pull_request(base), 1).artifacts, slack, discord)
    assert slack.messages[0] == slack.messages[1]
    # Discord's words are taken from Slack's message, which has no angle brackets.
    direct, relayed = (message["embeds"][0] for message in discord.messages)
    assert relayed == direct | {"description": direct["description"].replace("\\<", "\u2039")}


@pytest.mark.parametrize(
    "inputs",
    [{"token": "x"}, {"slack-webhook": ""}, {"discord-webhook": "x"}, {"args": "--comment"}, {"args": "--notify"}],
)
def test_a_job_that_is_set_up_to_post_is_refused(checkout, github, inputs):
    assert "bulwark-report.yml" in act(checkout, github, pull_request("main"), 2, inputs).log
    assert not (checkout.folder / ".bulwark").exists()


def test_install_takes_no_program_from_a_cache(checkout, github, tmp_path):
    script(tmp_path / "tools", "rustup", "")
    built = '"$RUNNER_TEMP/bulwark-program/bin"'
    script(tmp_path / "tools", "cargo", f"mkdir -p {built}; ln -s '{shutil.which('bulwark')}' {built}")
    job = Job(checkout, github, "push", {}, env={"PATH": f"{tmp_path}/tools:{os.defpath}"})
    job.use({"command": "install"})
    assert (job.code, job.used) == (0, []), job.log


def test_comment_false_gives_no_comment(checkout, github, slack):
    job = act(checkout, github, pull_request(regress(checkout)), 1, {"comment": "false"})
    report(checkout, github, job.artifacts, slack)
    assert (github.comments, len(slack.messages)) == ([], 1)


def test_a_report_goes_only_where_the_event_says(checkout, github):
    other = github.add_pull(8, "other", "main", "Another", "")
    other["head"]["sha"] = HEAD
    report(checkout, github, handed(request="8"))
    report(checkout, github, handed(request="7/../8"))
    report(checkout, github, handed(request="8"), pull_requests=[{"number": 8, "base": {"repo": {"id": 2}}}])
    report(checkout, github, handed(key="command-99"))
    report(checkout, github, handed(), head_sha="b" * 40)
    report(checkout, github, {})
    assert github.comments == []


def test_a_report_is_only_text(checkout, github, slack, discord):
    text = WORDS.replace("```", "") + "\n🙂_" * 40_000
    report(checkout, github, handed(text, chat=printed(text)), slack, discord)
    prose = Rendered(github.bodies()[0]).prose
    assert not re.search(r"@all|#12|\x1b|(?m:^/)", prose) and "did not fit" in prose
    assert (len(slack.messages), len(discord.messages), slack.live, discord.live) == (1, 1, [], [])
    assert "channel" not in slack.messages[0]


@pytest.mark.parametrize(
    "chat", ["slack: {", "slack: []\ndiscord: 1", printed(7), f"slack: {'[' * 9999}"], ids=range(4)
)
def test_a_summary_that_cannot_be_read_is_left_out(checkout, github, slack, chat):
    report(checkout, github, handed(chat=chat), slack)
    assert (len(github.comments), slack.requests) == (1, [])


def test_a_report_outlasts_the_hosts_trouble(checkout, github, slack):
    theirs = github.add_comment("reed", "<!-- bulwark:gate-x -->\nMine")
    github.fail("POST", BAD_GATEWAY, lands=True)
    github.limit("GET", 1)
    slack.fail("POST", BAD_GATEWAY)
    assert "not sent" in report(checkout, github, handed(chat=printed("x")), slack).log
    assert (len(github.comments), theirs["body"][-4:], github.impatient) == (2, "Mine", [])
    github.fail("PATCH", github.FORBIDDEN)
    assert "pull-requests: write" in report(checkout, github, handed(), code=1).log


def test_the_report_action_refuses_an_event_whose_workflow_a_change_edits(checkout, github):
    job = Job(checkout, github, "pull_request", pull_request("main"))
    job.use({}, "/integrations/github/report")
    assert (job.code, "workflow_run" in job.log, job.used) == (1, True, [])


def test_a_shallow_merge_is_compared_with_its_first_parent(checkout, github, tmp_path):
    stale = checkout.git("rev-parse", "HEAD")
    regress(checkout)
    checkout.git("switch", "--quiet", "--create", "merged", "main")
    checkout.git("merge", "--quiet", "--no-ff", "--no-edit", "feature")
    checkout.git("push", "--quiet", "origin", "merged")
    git(tmp_path, "clone", "--quiet", "--depth=1", "--branch=merged", checkout.remote.as_uri(), "shallow")
    checkout.folder = tmp_path / "shallow"
    job = act(checkout, github, pull_request(stale), 1, env={"GITHUB_SHA": checkout.git("rev-parse", "HEAD")})
    assert "BLOCKED" in job.summary()


def test_a_push_is_gated_and_gets_no_comment(checkout, github, slack):
    report(checkout, github, act(checkout, github, {"before": regress(checkout)}, 1, on="push").artifacts, slack)
    assert len(slack.messages) == 1
    assert "no base" in act(checkout, github, {"before": "0" * 40}, 2, on="push").log
    # As after a checkout that kept no credentials: only origin/main is known, and nothing can be fetched.
    checkout.git("branch", "--delete", "--force", "main")
    checkout.git("remote", "set-url", "origin", "gone")
    act(checkout, github, {}, 1, {"base": "main"}, on="push")
    assert github.requests == []


def test_the_action_runs_check(checkout, github):
    checkout.run(f"check --target bot --update-baseline --baseline b.json {Checkout.QUICK}", 0)
    job = act(checkout, github, pull_request(""), 0, {"command": "check", "baseline": "b.json", "args": ""})
    report(checkout, github, job.artifacts)
    (body,) = github.bodies()
    assert re.match(r"<!-- bulwark:check-bot-\w{8} -->\n", body)


@pytest.mark.parametrize("fork", [{"id": 2, "full_name": "mallory/shop"}, None])
def test_a_fork_is_gated_and_gets_no_comment(checkout, github, slack, fork):
    job = act(checkout, github, pull_request(regress(checkout), fork and fork["full_name"]), 1)
    assert "BLOCKED" in job.summary()
    assert report(checkout, github, job.artifacts, slack, head_repository=fork).used == []
    assert github.requests == slack.requests == []


@pytest.mark.parametrize("on", ["pull_request_target", "issue_comment", "workflow_run"])
def test_an_event_that_gives_a_fork_secrets_is_refused(checkout, github, on):
    assert "secrets" in act(checkout, github, pull_request("main"), 2, on=on).log
    assert not (checkout.folder / ".bulwark").exists()


@pytest.mark.parametrize(
    "name", ["command", "target", "base", "traffic", "strict", "args", "comment", "program", "cache"]
)
def test_a_bad_input_fails_the_job_and_reaches_no_shell(checkout, github, name):
    act(checkout, github, pull_request("main"), 2, {name: SHELL})
    assert github.comments == []


def test_an_inconclusive_gate_is_reported_and_fails_the_job(checkout, github, slack):
    dud = '\n[[faults]]\nname = "dud"\non = "lookup_order"\nwhen = "false"\nsteps = [{ do = "disconnect" }]\n'
    checkout.write("bot/bulwark.toml", checkout.read("bot/bulwark.toml") + dud)
    job = act(checkout, github, pull_request(checkout.push("dud")), 2, {"args": "--fault dud --trials 10"})
    report(checkout, github, job.artifacts, slack)
    shown = [*github.bodies(), job.summary(), json.dumps(slack.messages)]
    assert ["INCONCLUSIVE" in text for text in shown] == [True] * 3, job.log
    assert ElementTree.parse(job.outputs["junit"]).find(".//failure") is not None
