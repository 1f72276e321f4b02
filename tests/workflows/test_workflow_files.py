"""What the CI templates' files say, without running them."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support.git_checkout import git
from support.project import REPOSITORY
from support.workflow_files import ACTIONS, EXAMPLES, NOTES, OURS, TEMPLATE, load


def test_the_examples_pass_actionlint(tmp_path):
    # With our actions as local ones, it checks their inputs and outputs too.
    git(tmp_path, "init", "--quiet")
    shutil.copy(ACTIONS[0], tmp_path)
    shutil.copytree(REPOSITORY / "integrations", tmp_path / "integrations")
    (workflows := tmp_path / ".github/workflows").mkdir(parents=True)
    for example in EXAMPLES:
        shutil.copy(example, workflows)
        local = OURS.sub(lambda found: f".{found[1] or '/'}", example.read_text())
        (workflows / f"local-{example.name}").write_text(local)
    subprocess.run(["actionlint"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("schema", "files"), [("github-actions", ACTIONS), ("gitlab-ci", [TEMPLATE, NOTES])])
def test_the_files_fit_their_schemas(schema, files, tmp_path):
    if schema == "gitlab-ci":
        # The schema lets a hidden job hold anything.
        (tmp_path / "job.yml").write_text(yaml.safe_dump({"bulwark": load(TEMPLATE)[".bulwark"]}))
        files = [*files, tmp_path / "job.yml"]
    subprocess.run(["check-jsonschema", f"--builtin-schema=vendor.{schema}", *files], check=True)


def test_no_script_holds_an_expression():
    jobs = [job for file in EXAMPLES for job in load(file)["jobs"].values()] + [load(file)["runs"] for file in ACTIONS]
    assert not [step for job in jobs for step in job["steps"] if "${{" in step.get("run", "")]


# No code of a change is in a job that can write.

# All that such a job may do: run our scripts, from the commit that the workflow names, on files that it downloads.
POSTING_STEPS = {"/integrations/github/report": [None], "/integrations/github/commands": ["read", "reply"]}
POSTING_SCRIPT = re.compile(r'python3 -I "\$GITHUB_ACTION_PATH/\w+\.py"')
# Under these, the workflow's file is the default branch's.
UNEDITABLE = {"issue_comment", "workflow_run"}


def shown_workflows():
    pages = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]
    blocks = [block for page in pages for block in re.findall(r"(?s)```ya?ml\n(.*?)```", page.read_text("utf-8"))]
    return [yaml.safe_load(block) for block in blocks if "runs-on:" in block]


def exposures(workflow):
    """The ways in which a change's code could get to a token that writes, or to a secret."""
    # YAML 1.1 reads the key `on` as true.
    events = {workflow[True]} if isinstance(workflow[True], str) else set(workflow[True])
    for name, job in workflow["jobs"].items():
        # With none named, the repository's default holds, which may be to write.
        permissions = job.get("permissions", workflow.get("permissions", "write-all"))
        has_secret = re.search(r"\bsecrets\b", json.dumps([job, workflow.get("env")]))
        for step in job["steps"]:
            is_checkout = step.get("uses", "").startswith("actions/checkout")
            if is_checkout and step.get("with", {}).get("persist-credentials") is not False:
                yield f"{name} leaves its token in the checkout"
        if "write" not in json.dumps(permissions) and not has_secret:
            continue
        if not events <= UNEDITABLE:
            yield f"a change can edit {name}"
        if {"container", "services"} & set(job) or not job["runs-on"].startswith("ubuntu-"):
            yield f"{name} has no machine of its own"
        if re.search(r"needs\.(?!read\.)", json.dumps(job)):
            yield f"{name} takes an output of the agent's job"
        for step in job["steps"]:
            ours = OURS.fullmatch(step.get("uses", ""))
            if not ours or step.get("with", {}).get("step") not in POSTING_STEPS.get(ours[1], []):
                yield f"{name} does more than post"


def test_no_workflow_lets_a_change_reach_a_token_that_writes():
    assert shown_workflows()
    assert [way for workflow in [*map(load, EXAMPLES), *shown_workflows()] for way in exposures(workflow)] == []


POST = "      - uses: OWNER/bulwark/integrations/github/report@COMMIT"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("bulwark", "contents: read", "pull-requests: write"),
        ("bulwark", "permissions:\n  contents: read", ""),
        ("bulwark", "persist-credentials: false", "persist-credentials: true"),
        ("bulwark", "target: .", "target: ${{ secrets.ANY }}"),
        ("bulwark-report", "workflow_run:", "pull_request:"),
        ("bulwark-report", POST, f"      - run: npm ci\n{POST}"),
        ("bulwark-report", POST, f"      - uses: ./local\n{POST}"),
        ("bulwark-report", POST, f"      - uses: OWNER/bulwark@COMMIT\n{POST}"),
        ("bulwark-commands", "contents: read", "contents: write"),
        ("bulwark-commands", "step: reply", "step: run"),
        ("bulwark-commands", "needs.read.outputs.request", "needs.run.outputs.request"),
    ],
)
def test_a_workflow_that_does_is_found(file, old, new):
    text = (REPOSITORY / f"integrations/github/{file}.yml").read_text()
    assert list(exposures(yaml.safe_load(text.replace(old, new))))


@pytest.mark.parametrize("path", POSTING_STEPS)
def test_an_action_that_posts_takes_only_data(path):
    for step in load(Path(f"{REPOSITORY}{path}/action.yml"))["runs"]["steps"]:
        if "run" in step:
            assert POSTING_SCRIPT.fullmatch(step["run"])
        else:
            assert re.fullmatch(r"actions/(up|down)load-artifact@v\d+", step["uses"])
            assert re.fullmatch(r"\$\{\{ runner.temp \}\}/bulwark-[a-z]+", step["with"]["path"])


def test_the_job_for_notes_takes_nothing_from_a_pipeline():
    (job,) = load(NOTES).values()
    assert set(job) == {"image", "rules", "resource_group", "inherit", "variables", "script"}
    assert (job["variables"], job["inherit"]) == ({"GIT_STRATEGY": "none"}, {"default": False})
    assert job["rules"] == [{"if": '$CI_PIPELINE_SOURCE == "schedule" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH'}]
    assert list(load(TEMPLATE)) == [".bulwark"]
