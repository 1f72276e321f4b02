"""The commands in comments on a pull request, against a stand-in for GitHub."""

import base64
import json
import re

import pytest

from support.git_checkout import Checkout, git
from support.github_runner import Job, assert_kept_apart, noting_install, play
from support.markdown import Rendered
from support.mock_hosts import BAD_GATEWAY, SECRET, Reply
from support.workflow_files import SHELL, WORDS, script


def say(checkout, github, body, login="wendy", **options):
    """Comments on the pull request, and gives the jobs that the workflow runs for it."""
    github.pulls[0]["head"]["sha"] = checkout.git("rev-parse", "HEAD")
    comment = {"id": 99, "body": body, "user": github.account(login), "author_association": "MEMBER"}
    event = {"action": "created", "comment": comment, "issue": {"number": 7, "pull_request": {"url": "…"}}}
    env = {"TARGET": "bot", "ATTACK_ARGS": Checkout.QUICK, "FIX_ARGS": Checkout.FIX}
    jobs = play("bulwark-commands", checkout, github, "issue_comment", event, env=env, **options)
    assert_kept_apart(jobs.values())
    return jobs


def codes(jobs):
    return {name: job.code for name, job in jobs.items()}


@pytest.mark.parametrize("login", ["tri", "reed", "stranger", "ghost", "helper[bot]"])
def test_who_cannot_write_is_ignored(checkout, github, login):
    github.roles["helper[bot]"] = "write"
    assert codes(say(checkout, github, "/bulwark fix pr", login)) == {"read": 0}
    assert github.comments == []


def test_nothing_runs_if_access_cannot_be_checked(checkout, github):
    github.fail("GET", Reply(503, "unavailable", {"retry-after": 0}), times=3)
    assert codes(say(checkout, github, "/bulwark attack")) == {"read": 1}


@pytest.mark.parametrize("login", ["ada", "max", "wendy"])
def test_a_writer_gets_help(checkout, github, login):
    assert codes(say(checkout, github, "/bulwark help", login)) == {"read": 0}
    assert "/bulwark fix pr" in github.bodies()[0]


@pytest.mark.parametrize(
    ("repo", "state", "says"), [({"id": 2}, "open", "fork"), (None, "open", "fork"), ({"id": 1}, "closed", "closed")]
)
def test_no_command_runs_on_a_fork_or_a_closed_request(checkout, github, repo, state, says):
    github.pulls[0]["head"]["repo"], github.pulls[0]["state"] = repo, state
    assert codes(say(checkout, github, "/bulwark attack", "ada")) == {"read": 0}
    assert says in github.bodies()[0]


@pytest.mark.parametrize("words", [f"attack {SHELL}", f"replay {SHELL} 1", "replay --live 1", "fix pr --remote x"])
def test_other_words_are_refused_and_not_repeated(checkout, github, words):
    assert codes(say(checkout, github, f"/bulwark {words}")) == {"read": 0}
    (body,) = github.bodies()
    assert "does not know" in body and words not in body


def test_attack_replies_and_its_seed_replays(checkout, github):
    assert codes(say(checkout, github, f"/bulwark attack\r\n{SHELL}")) == {"read": 0, "run": 1, "reply": 0}
    (body,) = github.bodies()
    assert "`/bulwark attack` **failed**" in body
    seed = re.search(r"--seed[ =](\d+)", body)[1]
    # The comment's id is the same, as in a rerun, so the reply is edited.
    assert codes(say(checkout, github, f"/bulwark replay rate-limit {seed}")) == {"read": 0, "run": 1, "reply": 0}
    (body,) = github.bodies()
    assert "429" in Rendered(body).code


def test_fix_pr_opens_a_request_whose_tests_replay(checkout, github, tmp_path):
    branch = github.pulls[0]["head"]["ref"] = f"work/{SHELL}"
    checkout.git("push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")
    checkout.git("switch", "--quiet", "--detach")
    checkout.git("config", "--remove-section", "user")
    github.remote = checkout.remote
    assert codes(say(checkout, github, "/bulwark fix")) == {"read": 0, "run": 0, "reply": 0}
    assert github.opened() == []

    # The second time is as in a rerun.
    for _ in range(2):
        jobs = say(checkout, github, "/bulwark fix pr", installing=noting_install(tmp_path / "theirs"))
        assert codes(jobs) == {"read": 0, "run": 0, "ship": 0}, [job.log for job in jobs.values()]
    assert SECRET not in (tmp_path / "theirs/seen").read_text()
    ((source, into, description, link),) = github.opened()
    assert (into, link in github.bodies()[0], source in github.bodies()[0]) == (branch, True, True)
    assert "rate-limit" in description
    assert (
        git(checkout.remote, "log", "-1", "--format=%an %P", source)
        == f"{github.BOT} {checkout.git('rev-parse', 'HEAD')}"
    )
    local = checkout.git("for-each-ref", "--format=%(tree)", "refs/heads/bulwark")
    assert git(checkout.remote, "rev-parse", f"{source}^{{tree}}") == local

    checkout.git("fetch", "--quiet")
    checkout.git("switch", "--quiet", source)
    assert codes(say(checkout, github, "/bulwark replay")) == {"read": 0, "run": 0, "reply": 0}
    assert "`/bulwark replay` **passed**" in github.bodies()[0]


def ship(checkout, github, *, permissions=None, name="fix pr", file=None, **changes):
    """The step `reply` alone, on fixes that the agent's job made up."""
    github.remote = checkout.remote
    file = {"path": "bot/new.bin", "mode": "100644", "content": base64.b64encode(b"\0\xff").decode()} | (file or {})
    fixes = {"branch": "bulwark/fix-bot-0123abcd", "description": WORDS, "files": [file]} | changes
    artifacts = {"bulwark-command": {"exit-code": b"0", "fixes.json": json.dumps(fixes).encode()}}
    request = {"name": name, "fault": None, "seed": None, "number": 7, "comment": 99, "branch": "main"}
    request["commit"] = checkout.git("rev-parse", "HEAD")
    permissions = permissions or {"contents": "write", "pull-requests": "write"}
    job = Job(checkout, github, "issue_comment", {}, permissions, {"TARGET": "./bot/"}, artifacts)
    job.use({"step": "reply", "request": json.dumps(request)}, "/integrations/github/commands")
    return job


def test_fixes_are_shipped_as_data_and_once(checkout, github):
    github.fail("POST", BAD_GATEWAY, lands=True)
    assert ship(checkout, github).code == 0
    ((source, _, description, _),) = github.opened()
    assert git(checkout.remote, "diff", "--numstat", "main", source) == "-\t-\tbot/new.bin"
    assert not re.search(r"@all|#12", description)
    # A branch that exists may hold a reviewer's commits.
    pushed = git(checkout.remote, "rev-parse", source)
    assert ship(checkout, github, file={"path": "bot/other"}).code == 0
    assert (git(checkout.remote, "rev-parse", source), len(github.opened())) == (pushed, 1)


ODD_PATHS = [
    ".github/workflows/x.yml",
    "bot/.GitHub/x",
    "bot/.git/config",
    "bot/../x",
    "/bot/x",
    "bots/x",
    "bot/a\nb",
    7,
]


@pytest.mark.parametrize(
    "changes",
    [
        *({"file": {"path": path}} for path in ODD_PATHS),
        *({"file": {"mode": mode}} for mode in ("120000", "160000")),
        *({"branch": branch} for branch in ("main", "bulwark/fix-../../main-0123abcd")),
        {"file": {"content": "é"}},
        {"files": []},
        {"files": None},
    ],
    ids=str,
)
def test_fixes_that_bulwark_would_not_make_are_not_pushed(checkout, github, changes):
    assert ship(checkout, github, **changes).code == 1
    assert "were not pushed" in github.bodies()[0]
    assert not [request for request in github.requests if "/git/" in request.path]


def test_only_fix_pr_ships(checkout, github):
    assert ship(checkout, github, name="attack").code == 0
    assert github.opened() == []


def test_an_older_workflow_is_told_why_it_cannot_ship(checkout, github):
    assert ship(checkout, github, permissions={"pull-requests": "write"}).code == 1
    assert "`contents: write`" in github.bodies()[0]


def test_a_run_has_no_token_and_its_output_stays_text(checkout, github, tmp_path):
    words = "```\n@everyone <img src=x>\n````\n::error::x\n\x1b[2J"
    (tmp_path / "words").write_text(f"{words}{'é' * 70_000}\n{words}the end")
    noisy = f"env >'{tmp_path}/env'; cat '{tmp_path}/words'; exit 1"
    script(tmp_path / "theirs", "bulwark", noisy)

    log = say(checkout, github, "/bulwark attack", installing=f"echo '{tmp_path}/theirs' >>\"$GITHUB_PATH\"")["run"].log
    assert SECRET not in (tmp_path / "env").read_text()
    assert "::error::" not in re.sub(r"(?s)::stop-commands::(\w+)\n.*\n::\1::\n", "", log)
    page = Rendered(github.bodies()[0])
    assert page.code.count("@everyone") == 2 and page.code.endswith("the end\n")
    assert "@" not in page.prose and "img" not in page.tags and "\x1b" not in page.code
