"""Comments on pull requests, against stand-ins for GitHub and GitLab."""

import json
import math
import re
import time

import pytest

from support.git_checkout import QUICK
from support.mock_hosts import BAD_GATEWAY, HANG_UP, SECRET, GitHub, GitLab, Reply

MARKER = "<!-- bulwark:notes -->"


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
