"""`fix --apply` and `fix --pr`, against stand-ins for GitHub and GitLab."""

import json
import re
import time

import pytest

from support.git_checkout import FIX, git
from support.markdown import Rendered
from support.mock_hosts import BAD_GATEWAY, SECRET, Reply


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


def test_pr_checks_what_it_needs_before_the_first_trial(checkout, github):
    assert "TOKEN" in checkout.run(f"fix --pr {FIX}", 2, env=github.env() | {"GITHUB_TOKEN": ""}).stderr
    assert "nowhere" in checkout.run(f"fix --pr --remote nowhere {FIX}", 2, env=github.env()).stderr
    checkout.git("switch", "--quiet", "--detach")
    assert "--pr-base" in checkout.run(f"fix --pr {FIX}", 2, env=github.env()).stderr
    assert checkout.run_folders() == []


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
    assert [(run / "fix.patch").is_file() for run in checkout.run_folders()] == [True]
    assert (state(checkout), github.opened()) == (before, [])
