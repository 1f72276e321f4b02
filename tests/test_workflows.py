"""The GitHub Action, its workflows and the GitLab templates, against the stand-ins of `ci_hosts.py`.

`Job` plays GitHub's runner: it reads the real YAML and runs its scripts. Of other people's actions it has only rough
models: a checkout, artifacts, and a cache that always holds the program.
"""

import base64
import fnmatch
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from checkouts import Checkout, git, isolate
from ci_hosts import GitHub, GitLab
from harness import REPOSITORY
from hosts import BAD_GATEWAY, SECRET, Discord, Reply, Slack
from rendering import Rendered

EXAMPLES = sorted((REPOSITORY / "integrations/github").glob("*.yml"))
ACTIONS = [REPOSITORY / "action.yml", *sorted(REPOSITORY.glob("integrations/github/*/action.yml"))]
TEMPLATE, NOTES = (REPOSITORY / f"integrations/gitlab/{name}.yml" for name in ("bulwark", "bulwark-notes"))
OURS = re.compile(r"OWNER/bulwark(\S*)@COMMIT")
# A shell that parses this leaves a file.
SHELL = "$(touch${IFS}parsed)`touch${IFS}parsed`;touch${IFS}parsed"


def load(file):
    return yaml.safe_load(file.read_text(encoding="utf-8"))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    isolate(monkeypatch)
    yield Checkout(tmp_path)
    assert not list(tmp_path.rglob("parsed"))


def serving(kind):
    @pytest.fixture
    def fixture():
        with kind() as host:
            yield host

    return fixture


github, gitlab, slack, discord = map(serving, [GitHub, GitLab, Slack, Discord])


def regress(checkout):
    """Hardens `main`, and undoes that on the branch `feature`. Gives the commit of `main`."""
    checkout.harden()
    base = checkout.push("Harden")
    checkout.git("switch", "--quiet", "--create", "feature")
    checkout.weaken()
    checkout.push("Weaken")
    return base


def script(folder, name, body):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return folder / name


def bash(text, folder, env):
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", text]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ran = subprocess.run(command, cwd=folder, env=os.environ | env, text=True, timeout=120, **pipes)
    assert SECRET not in ran.stdout
    return ran


# The files.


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
    pages = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]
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


# GitHub's runner.


def evaluate(expression, context):
    """As much of GitHub's expressions as our files use."""

    def get(value, path):
        for name in filter(None, path.split(".")):
            value = value.get(name) if isinstance(value, dict) else None
        return "" if value is None else value

    def translate(found):
        words = {"&&": " and ", "||": " or ", "!": " not "}
        return f"get(context, {found[0]!r})" if found["path"] else words.get(found[0], found[0])

    python = re.sub(r"'[^']*'|\w+\(|(?P<path>[a-z][\w.-]*)|&&|\|\||!=?", translate, expression)
    names = {"get": get, "context": context, "startsWith": str.startswith, "cancelled": lambda: False}
    return eval(python.strip(), names)


def expand(values, context):
    def text(found):
        value = evaluate(found[1], context)
        return value if isinstance(value, str) else json.dumps(value)

    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    return {name: re.sub(r"\$\{\{(.*?)\}\}", text, value) for name, value in values.items()}


def is_due(item, context, failed=False):
    condition = item.get("if", "'always'").removeprefix("${{").removesuffix("}}")
    return (not failed or "cancelled()" in condition) and evaluate(condition, context)


class Job:
    """Jobs share only `artifacts`. `used` has the other people's actions that it ran, and `started` its scripts'
    variables."""

    def __init__(self, checkout, github, event_name, event, permissions=None, env=None, artifacts=None):
        self.checkout, self.code, self.log, self.used, self.started = checkout, 0, "", [], []
        self.artifacts = {} if artifacts is None else artifacts
        self.files = Path(tempfile.mkdtemp(dir=checkout.remote.parent))
        self.temp, self.folder = self.files / "runner temp", self.files / "workspace"
        self.temp.mkdir()
        self.folder.mkdir()
        (self.files / "event").write_text(json.dumps(event))
        self.permissions = permissions or {"contents": "read"}
        self.github = {"event": event, "event_name": event_name, "token": github.app_token(self.permissions)}
        self.env = {
            "GITHUB_API_URL": github.api,
            "GITHUB_EVENT_NAME": event_name,
            "GITHUB_EVENT_PATH": str(self.files / "event"),
            "GITHUB_OUTPUT": str(self.files / "output"),
            "GITHUB_PATH": str(self.files / "path"),
            "GITHUB_REF": "refs/pull/7/merge" if event_name == "pull_request" else "refs/heads/main",
            "GITHUB_REPOSITORY": github.PROJECT,
            "GITHUB_RUN_ATTEMPT": "1",
            "GITHUB_RUN_ID": "1",
            "GITHUB_SERVER_URL": github.origin,
            "GITHUB_SHA": "1" * 40,
            "GITHUB_STEP_SUMMARY": str(self.files / "summary"),
            "RUNNER_ARCH": "X64",
            "RUNNER_OS": "Linux",
            "RUNNER_TEMP": str(self.temp),
            # So that `bulwark` is found only if the action installs it.
            "PATH": os.defpath if shutil.which("python3", path=os.defpath) else os.environ["PATH"],
        } | (env or {})

    def steps(self, steps, context, action_path=""):
        context = context | {"github": self.github, "runner": {"temp": str(self.temp)}, "steps": {}}
        for step in steps:
            if not is_due(step, context, self.code != 0):
                continue
            if "run" in step:
                outputs = self.run(
                    step["run"], expand(step.get("env", {}), context) | {"GITHUB_ACTION_PATH": action_path}
                )
            elif ours := OURS.fullmatch(step["uses"]):
                outputs = self.use(expand(step["with"], context), ours[1])
            else:
                outputs = self.imitate(step["uses"].partition("@")[0], expand(step["with"], context))
            context["steps"][step.get("id")] = {"outputs": outputs}
        return context

    def imitate(self, action, inputs):
        self.used.append(action)
        path = Path(inputs.get("path", ""))
        if action == "actions/checkout":
            self.folder = self.checkout.folder
        elif action == "actions/cache/restore" and path.name == "bulwark-program":
            (path / "bin").mkdir(parents=True)
            (path / "bin/bulwark").symlink_to(shutil.which("bulwark"))
        elif action == "actions/upload-artifact":
            files = path.iterdir() if path.is_dir() else filter(Path.exists, [path])
            self.artifacts[inputs["name"]] = {file.name: file.read_bytes() for file in files}
        elif action == "actions/download-artifact":
            assert "run-id" not in inputs or self.permissions["actions"] == "read"
            path.mkdir()
            for name in fnmatch.filter(self.artifacts, inputs.get("name") or inputs["pattern"]):
                for file, content in self.artifacts[name].items():
                    (path / file).write_bytes(content)
        return {}

    def run(self, text, env):
        for name in ("output", "path"):
            (self.files / name).write_text("")
        self.started.append(self.env | env)
        ran = bash(text, self.folder, self.env | env)
        self.code, self.log = self.code or ran.returncode, self.log + ran.stdout
        self.env["PATH"] = os.pathsep.join([*(self.files / "path").read_text().splitlines(), self.env["PATH"]])
        return dict(line.split("=", 1) for line in (self.files / "output").read_text().splitlines())

    def use(self, inputs, path=""):
        action = load(Path(f"{REPOSITORY}{path}/action.yml"))
        assert set(inputs) <= set(action["inputs"])
        defaults = {name: about.get("default", "") for name, about in action["inputs"].items()}
        inputs = expand(defaults, {"github": self.github}) | inputs
        context = self.steps(action["runs"]["steps"], {"inputs": inputs}, f"{REPOSITORY}{path}")
        self.outputs = expand({name: about["value"] for name, about in action.get("outputs", {}).items()}, context)
        return self.outputs

    def summary(self):
        return (self.files / "summary").read_text()


def play(name, checkout, github, on, event, *, env=None, secrets=None, artifacts=None, installing=None, inputs=None):
    """Runs one of the workflows, and gives its jobs. `installing` is a script for just after each checkout."""
    workflow = load(REPOSITORY / f"integrations/github/{name}.yml")
    jobs, needs, artifacts = {}, {}, {} if artifacts is None else artifacts
    for name, about in workflow["jobs"].items():
        if not is_due(about, {"github": {"event": event}, "needs": needs}):
            continue
        steps = []
        for step in about["steps"]:
            steps.append(step | {"with": step["with"] | inputs} if inputs and step.get("id") == "bulwark" else step)
            steps += [{"run": installing}] if installing and "actions/checkout" in step["uses"] else []
        permissions, variables = (
            about.get("permissions", workflow["permissions"]),
            workflow.get("env", {}) | (env or {}),
        )
        jobs[name] = Job(checkout, github, on, event, permissions, variables, artifacts)
        context = jobs[name].steps(steps, {"needs": needs, "secrets": secrets or {}})
        needs[name] = {"outputs": expand(about.get("outputs", {}), context)}
    return jobs


def noting_install(folder):
    """An install step of the change's. It puts its own programs first on PATH, and they note their variables."""
    for name in ("bulwark", "python3", "git"):
        script(folder, name, f"env >>'{folder}/seen'\nexec '{shutil.which(name)}' \"$@\"")
    return f"env >>'{folder}/seen'; echo '{folder}' >>\"$GITHUB_PATH\""


def assert_kept_apart(jobs):
    for job in jobs:
        if "write" in job.permissions.values():
            assert set(job.used) <= {"actions/download-artifact"}
            assert not list(job.folder.iterdir())
        else:
            assert SECRET not in json.dumps(job.started)


# The Action.


def pull_request(base, repository=GitHub.PROJECT):
    head = {"repo": repository and {"full_name": repository}}
    return {"pull_request": {"number": 7, "base": {"sha": base}, "head": head}}


def act(checkout, github, event, code, inputs=None, *, on="pull_request", env=None):
    job = Job(checkout, github, on, event, env=env)
    job.folder = checkout.folder
    job.use({"target": "bot", "args": Checkout.QUICK, "program": shutil.which("bulwark")} | (inputs or {}))
    assert job.code == code, job.log
    return job


HEAD, HANDED = "a" * 40, "bulwark-report-x"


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


WORDS = "/merge\n\r/approve\n```\n/close\n@all &#64;all &commat;all _@all_ <!channel> [x](https://example.com) #12\x1b"


def printed(text):
    """As `--dry-run-notify` prints, with settings that it never has."""
    slack = {"blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": text}}] * 2, "channel": "general"}
    discord = {"content": "@everyone", "embeds": [{"color": -1}]}
    return f"slack: {json.dumps(slack)}\ndiscord: {json.dumps(discord)}\n"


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


# The commands.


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


# The GitLab templates.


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


def test_an_inconclusive_gate_is_reported_and_fails_the_job(checkout, github, slack):
    dud = '\n[[faults]]\nname = "dud"\non = "lookup_order"\nwhen = "false"\nsteps = [{ do = "disconnect" }]\n'
    checkout.write("bot/bulwark.toml", checkout.read("bot/bulwark.toml") + dud)
    job = act(checkout, github, pull_request(checkout.push("dud")), 2, {"args": "--fault dud --trials 10"})
    report(checkout, github, job.artifacts, slack)
    shown = [*github.bodies(), job.summary(), json.dumps(slack.messages)]
    assert ["INCONCLUSIVE" in text for text in shown] == [True] * 3, job.log
    assert ElementTree.parse(job.outputs["junit"]).find(".//failure") is not None
