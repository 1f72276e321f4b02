"""The GitLab templates, against a stand-in for GitLab."""

import shutil
from xml.etree import ElementTree

import pytest

from support.git_checkout import Checkout, git
from support.mock_hosts import SECRET
from support.project import REPOSITORY
from support.workflow_files import HEAD, NOTES, SHELL, TEMPLATE, WORDS, bash, load, regress


def pipeline(checkout, gitlab, base, code, before_script="", **variables):
    """Runs the job of a merge request, and gives the host its artifacts."""
    job = load(TEMPLATE)[".bulwark"]
    projects = ["CI_PROJECT_ID", "CI_MERGE_REQUEST_PROJECT_ID", "CI_MERGE_REQUEST_SOURCE_PROJECT_ID"]
    env = {"CI_API_V4_URL": gitlab.api} | dict.fromkeys(projects, gitlab.PROJECT_ID)
    env |= {"CI_PROJECT_DIR": str(checkout.folder), "CI_MERGE_REQUEST_IID": "7", "CI_MERGE_REQUEST_DIFF_BASE_SHA": base}
    env |= {"BULWARK_TARGET": "bot", "BULWARK_ARGS": Checkout.QUICK}
    lines = [*job["hooks"]["pre_get_sources_script"], before_script, *job["script"]]
    ran = bash("\n".join(lines), checkout.folder, env | variables)
    assert ran.returncode == code, ran.stdout
    kept = [file for path in job["artifacts"]["paths"] for file in (checkout.folder / path).glob("*")]
    files = {str(file.relative_to(checkout.folder)): file.read_text() for file in kept}
    gitlab.add_pipeline(checkout.git("rev-parse", "HEAD"), files, "failed" if code else "success")
    return ran.stdout


@pytest.fixture
def notes(checkout, gitlab, tmp_path):
    """Runs the scheduled job of the other project."""
    source = tmp_path / "bulwark source"
    shutil.copytree(REPOSITORY / "integrations", source / "integrations", ignore=shutil.ignore_patterns("__pycache__"))
    git(source, "init", "--quiet")
    git(source, "add", "--all")
    git(source, "-c", "user.name=Ada", "-c", "user.email=ada@example.com", "commit", "--quiet", "--message=Bulwark")
    env = gitlab.env() | {"CI_PROJECT_ID": "43", "BULWARK_PROJECTS": gitlab.PROJECT, "TMPDIR": str(tmp_path)}
    env |= {"BULWARK_URL": source.as_uri(), "BULWARK_REV": git(source, "rev-parse", "HEAD")}

    def run(code=0, **variables):
        ran = bash("\n".join(load(NOTES)["bulwark-notes"]["script"]), tmp_path, env | variables)
        assert ran.returncode == code, ran.stdout
        return ran.stdout

    return run


def test_the_job_has_no_token_and_another_project_keeps_one_note(checkout, gitlab, slack, notes):
    base = regress(checkout)
    notes()
    gitlab.requests.clear()
    assert "slack: {" not in pipeline(checkout, gitlab, base, 1)
    assert gitlab.requests == []
    for _ in range(2):
        notes(**slack.env())
    assert ("BLOCKED" in gitlab.bodies()[0], len(slack.messages), gitlab.count("PUT")) == (True, 1, 0)
    junit = load(TEMPLATE)[".bulwark"]["artifacts"]["reports"]["junit"]
    assert ElementTree.parse(checkout.folder / junit).find(".//failure") is not None

    checkout.harden()
    pipeline(checkout, gitlab, "", 0, BULWARK_BASE="origin/main")
    notes(**slack.env())
    (note,) = gitlab.bodies()
    assert "APPROVED" in note and "APPROVED" in slack.messages[1]["text"]


def test_the_template_runs_check(checkout, gitlab):
    checkout.run(f"check --target bot --update-baseline {Checkout.QUICK}", 0)
    pipeline(checkout, gitlab, "", 0, BULWARK_COMMAND="check", BULWARK_ARGS="--dry-run-notify")


@pytest.mark.parametrize("name", ["GITLAB_TOKEN", "SLACK_WEBHOOK_URL", "DISCORD_WEBHOOK_URL"])
def test_a_job_that_can_see_a_token_stops_before_the_changes_code(checkout, gitlab, name):
    assert "bulwark-notes.yml" in pipeline(checkout, gitlab, "main", 2, "touch installed", **{name: SECRET})
    assert not (checkout.folder / "installed").exists()


@pytest.mark.parametrize("flag", ["--comment", "--notify"])
def test_a_job_that_is_to_post_is_refused(checkout, gitlab, flag):
    assert "bulwark-notes.yml" in pipeline(checkout, gitlab, "main", 2, BULWARK_ARGS=flag)


def test_notes_are_not_posted_from_the_gated_project(gitlab, notes):
    gitlab.add_pipeline(HEAD, {".bulwark/reports/report.md": "A report"})
    assert "project of its own" in notes(1, CI_PROJECT_ID=gitlab.PROJECT_ID)
    assert gitlab.comments == []


def test_a_note_gives_no_command(gitlab, notes):
    gitlab.add_pipeline(HEAD, {".bulwark/reports/report.md": WORDS})
    notes()
    assert (len(gitlab.comments), gitlab.quick_actions) == (1, [])


def test_notes_wait_for_a_report_and_go_on_after_a_failure(gitlab, notes):
    for number in (8, 9, 10):
        gitlab.add_pull(number, f"branch-{number}", "main", "Another", "")
    files = {".bulwark/reports/report.md": "A report"}
    for pull, job in enumerate([(files,), (files,), (files, "running"), ({"other.xml": ""},)]):
        gitlab.add_pipeline(HEAD, *job, pull=pull)
    gitlab.fail("POST", gitlab.FORBIDDEN)
    log = notes(1, BULWARK_PROJECTS=f"acme/gone {gitlab.PROJECT_ID}")
    assert "acme/gone: GitLab answered 404" in log and "!8: GitLab answered 403" in log
    assert [note["noteable_iid"] for note in gitlab.comments] == [7]


def test_a_fork_is_gated_only_in_the_fork(checkout, gitlab, notes):
    base, fork = regress(checkout), {"CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "99"}
    assert "fork" in pipeline(checkout, gitlab, base, 2, **fork)
    assert not (checkout.folder / ".bulwark").exists()
    pipeline(checkout, gitlab, base, 1, **fork, CI_PROJECT_ID="99")
    gitlab.pulls[0]["source_project_id"] = 99
    notes()
    assert gitlab.comments == []


@pytest.mark.parametrize("name", ["COMMAND", "TARGET", "BASE", "TRAFFIC", "ARGS"])
def test_a_bad_variable_fails_the_job_and_reaches_no_shell(checkout, gitlab, name):
    pipeline(checkout, gitlab, checkout.git("rev-parse", "HEAD"), 2, **{f"BULWARK_{name}": SHELL})
