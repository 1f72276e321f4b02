"""The GitHub Action, the `/bulwark` workflow and the GitLab template, against the stand-ins of `hosts.py`.

`Job` plays GitHub's runner: it reads the real YAML and runs its scripts. It skips other people's actions, so caches,
checkouts and artifacts are not tested.
"""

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
from harness import REPOSITORY
from hosts import SECRET, GitHub, GitLab, Reply, Slack
from rendering import Rendered

EXAMPLES = sorted((REPOSITORY / "integrations/github").glob("*.yml"))
ACTIONS = [REPOSITORY / "action.yml", REPOSITORY / "integrations/github/commands/action.yml"]
TEMPLATE = REPOSITORY / "integrations/gitlab/bulwark.yml"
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


github, gitlab, slack = serving(GitHub), serving(GitLab), serving(Slack)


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


@pytest.mark.parametrize(("schema", "files"), [("github-actions", ACTIONS), ("gitlab-ci", [TEMPLATE])])
def test_the_files_fit_their_schemas(schema, files, tmp_path):
    if schema == "gitlab-ci":
        # The schema lets a hidden job hold anything.
        (tmp_path / "job.yml").write_text(yaml.safe_dump({"bulwark": load(TEMPLATE)[".bulwark"]}))
        files = [*files, tmp_path / "job.yml"]
    subprocess.run(["check-jsonschema", f"--builtin-schema=vendor.{schema}", *files], check=True)


def test_no_script_holds_an_expression():
    jobs = [job for file in EXAMPLES for job in load(file)["jobs"].values()] + [load(file)["runs"] for file in ACTIONS]
    assert not [step for job in jobs for step in job["steps"] if "${{" in step.get("run", "")]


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

    python = re.sub(r"'[^']*'|\w+\(|\)\.\w+|(?P<path>[a-z][\w.-]*)|&&|\|\||!=?", translate, expression)
    python = re.sub(r"fromJSON\((.*?\))\)\.(\w+)", r"get(json.loads(\1), '\2')", python)
    names = {"get": get, "context": context, "json": json, "startsWith": str.startswith, "cancelled": lambda: False}
    return eval(python.strip(), names)


def expand(values, context):
    def text(found):
        value = evaluate(found[1], context)
        return value if isinstance(value, str) else json.dumps(value)

    return {name: re.sub(r"\$\{\{(.*?)\}\}", text, str(value)) for name, value in values.items()}


def is_due(item, context, failed=False):
    condition = item.get("if", "'always'").removeprefix("${{").removesuffix("}}")
    return (not failed or "cancelled()" in condition) and evaluate(condition, context)


class Job:
    """Jobs share RUNNER_TEMP, which stands in for artifacts, and for a cache that already holds the program."""

    def __init__(self, checkout, github, event_name, event, permissions=None, env=None):
        self.folder, self.code, self.log = checkout.folder, 0, ""
        self.temp = checkout.remote.parent / "runner temp"
        if not self.temp.exists():
            (self.temp / "bulwark-program/bin").mkdir(parents=True)
            (self.temp / "bulwark-program/bin/bulwark").symlink_to(shutil.which("bulwark"))
        self.files = Path(tempfile.mkdtemp(dir=self.temp))
        (self.files / "event").write_text(json.dumps(event))
        self.github = {"event": event, "token": github.app_token(permissions or {"pull-requests": "write"})}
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
        context = context | {"github": self.github, "steps": {}}
        for step in steps:
            if not is_due(step, context, self.code != 0):
                continue
            if "run" in step:
                outputs = self.run(step["run"], expand(step["env"], context) | {"GITHUB_ACTION_PATH": action_path})
            elif ours := OURS.fullmatch(step["uses"]):
                outputs = self.use(expand(step["with"], context), ours[1])
            else:
                continue
            context["steps"][step.get("id")] = {"outputs": outputs}
        return context

    def run(self, text, env):
        for name in ("output", "path"):
            (self.files / name).write_text("")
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
        self.outputs = expand({name: about["value"] for name, about in action["outputs"].items()}, context)
        return self.outputs

    def summary(self):
        return (self.files / "summary").read_text()


# The Action.


def pull_request(base, repository=GitHub.PROJECT):
    head = {"repo": repository and {"full_name": repository}}
    return {"pull_request": {"number": 7, "base": {"sha": base}, "head": head}}


def act(checkout, github, event, code, inputs=None, *, on="pull_request", env=None):
    job = Job(checkout, github, on, event, env=env)
    job.use({"target": "bot", "args": Checkout.QUICK, "program": shutil.which("bulwark")} | (inputs or {}))
    assert job.code == code, job.log
    return job


def test_the_action_keeps_one_comment(checkout, github, slack):
    event = pull_request(regress(checkout))
    job = act(checkout, github, event, 1, {"slack-webhook": slack.url})
    assert ["BLOCKED" in text for text in [*github.bodies(), job.summary(), json.dumps(slack.messages)]] == [True] * 3
    assert job.outputs["exit-code"] == "1"
    assert ElementTree.parse(job.outputs["junit"]).find(".//failure") is not None

    checkout.harden()
    act(checkout, github, event, 0)
    (body,) = github.bodies()
    assert "APPROVED" in body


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


def test_a_push_is_gated_and_gets_no_comment(checkout, github):
    act(checkout, github, {"before": regress(checkout)}, 1, on="push")
    assert "no base" in act(checkout, github, {"before": "0" * 40}, 2, on="push").log
    # As after a checkout that kept no credentials: only origin/main is known, and nothing can be fetched.
    checkout.git("branch", "--delete", "--force", "main")
    checkout.git("remote", "set-url", "origin", "gone")
    act(checkout, github, {}, 1, {"base": "main"}, on="push")
    assert github.requests == []


def test_the_action_runs_check(checkout, github):
    checkout.run(f"check --target bot --update-baseline --baseline b.json {Checkout.QUICK}", 0)
    act(checkout, github, pull_request(""), 0, {"command": "check", "baseline": "b.json", "args": ""})
    assert [body.split("\n")[0] for body in github.bodies()] == ["<!-- bulwark:check-refundbot -->"]


@pytest.mark.parametrize("fork", ["mallory/shop", None])
def test_a_fork_is_gated_with_no_secret(checkout, github, slack, fork):
    job = Job(checkout, github, "pull_request", pull_request(regress(checkout), fork))
    started, run = [], job.run
    job.run = lambda text, env: started.append(env) or run(text, env)
    job.use({"target": "bot", "args": Checkout.QUICK, "program": shutil.which("bulwark"), "slack-webhook": slack.url})
    assert (job.code, "BLOCKED" in job.summary()) == (1, True)
    assert SECRET not in json.dumps([started, job.env])
    assert github.requests == slack.requests == []


@pytest.mark.parametrize("on", ["pull_request_target", "issue_comment", "workflow_run"])
def test_an_event_that_gives_a_fork_secrets_is_refused(checkout, github, on):
    assert "secrets" in act(checkout, github, pull_request("main"), 2, on=on).log
    assert not (checkout.folder / ".bulwark").exists()


@pytest.mark.parametrize("name", ["command", "target", "base", "traffic", "strict", "args", "comment", "program"])
def test_a_bad_input_fails_the_job_and_reaches_no_shell(checkout, github, name):
    act(checkout, github, pull_request("main"), 2, {name: SHELL})
    assert github.comments == []


# The commands.


def say(checkout, github, body, login="wendy", *, env=None):
    """Comments on the pull request, and gives the jobs that the workflow runs for it."""
    github.pulls[0]["head"]["sha"] = checkout.git("rev-parse", "HEAD")
    comment = {"id": 99, "body": body, "user": github.account(login), "author_association": "MEMBER"}
    event = {"action": "created", "comment": comment, "issue": {"number": 7, "pull_request": {"url": "…"}}}
    workflow = load(REPOSITORY / "integrations/github/bulwark-commands.yml")
    env = workflow["env"] | {"TARGET": "bot", "ATTACK_ARGS": Checkout.QUICK, "FIX_ARGS": Checkout.FIX} | (env or {})
    jobs, needs = {}, {}
    for name, about in workflow["jobs"].items():
        if is_due(about, {"github": {"event": event}, "needs": needs}):
            jobs[name] = Job(checkout, github, "issue_comment", event, about["permissions"], env)
            context = jobs[name].steps(about["steps"], {"needs": needs})
            needs[name] = {"outputs": expand(about.get("outputs", {}), context)}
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


def test_fix_pr_opens_a_request_whose_tests_replay(checkout, github):
    branch = github.pulls[0]["head"]["ref"] = f"work/{SHELL}"
    checkout.git("push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")
    checkout.git("switch", "--quiet", "--detach")
    checkout.git("config", "--remove-section", "user")
    github.remote = checkout.remote
    assert codes(say(checkout, github, "/bulwark fix")) == {"read": 0, "run": 0, "reply": 0}
    assert github.opened() == []

    assert codes(say(checkout, github, "/bulwark fix pr")) == {"read": 0, "ship": 0, "reply": 0}
    ((source, into, _, link),) = github.opened()
    assert (into, link in github.bodies()[0]) == (branch, True)
    assert git(checkout.remote, "log", "-1", "--format=%an", source) == github.BOT

    checkout.git("switch", "--quiet", source)
    assert codes(say(checkout, github, "/bulwark replay")) == {"read": 0, "run": 0, "reply": 0}
    assert "`/bulwark replay` **passed**" in github.bodies()[0]


def test_a_run_has_no_token_and_its_output_stays_text(checkout, github, tmp_path):
    words = "```\n@everyone <img src=x>\n````\n::error::x\n\x1b[2J"
    (tmp_path / "words").write_text(f"{words}{'é' * 70_000}\n{words}the end")
    noisy = f"env >'{tmp_path}/env'; cat '{tmp_path}/words'; exit 1"
    (tmp_path / "runner temp/bulwark-program").mkdir(parents=True)
    real = f"exec '{shutil.which('bulwark')}' \"$@\""
    script(tmp_path / "runner temp/bulwark-program/bin", "bulwark", f'[ "$1" = chaos ] || {real}\n{noisy}')

    log = say(checkout, github, "/bulwark attack")["run"].log
    assert SECRET not in (tmp_path / "env").read_text()
    assert "::error::" not in re.sub(r"(?s)::stop-commands::(\w+)\n.*\n::\1::\n", "", log)
    page = Rendered(github.bodies()[0])
    assert page.code.count("@everyone") == 2 and page.code.endswith("the end\n")
    assert "@" not in page.prose and "img" not in page.tags and "\x1b" not in page.code


# The GitLab template.


def pipeline(checkout, gitlab, base, code, **variables):
    projects = ["CI_MERGE_REQUEST_PROJECT_ID", "CI_MERGE_REQUEST_SOURCE_PROJECT_ID"]
    env = gitlab.env() | dict.fromkeys(projects, gitlab.PROJECT_ID)
    env |= {"CI_PROJECT_DIR": str(checkout.folder), "CI_MERGE_REQUEST_IID": "7", "CI_MERGE_REQUEST_DIFF_BASE_SHA": base}
    env |= {"BULWARK_TARGET": "bot", "BULWARK_ARGS": Checkout.QUICK}
    ran = bash("\n".join(load(TEMPLATE)[".bulwark"]["script"]), checkout.folder, env | variables)
    assert ran.returncode == code, ran.stdout
    return ran.stdout


def test_the_template_keeps_one_note(checkout, gitlab, slack):
    base = regress(checkout)
    pipeline(checkout, gitlab, base, 1, **slack.env())
    assert ("BLOCKED" in gitlab.bodies()[0], len(slack.messages)) == (True, 1)
    junit = load(TEMPLATE)[".bulwark"]["artifacts"]["reports"]["junit"]
    assert ElementTree.parse(checkout.folder / junit).find(".//failure") is not None

    checkout.harden()
    pipeline(checkout, gitlab, "", 0, BULWARK_BASE="origin/main")
    (note,) = gitlab.bodies()
    assert "APPROVED" in note


def test_the_template_runs_check_without_a_token(checkout, gitlab):
    checkout.run(f"check --target bot --update-baseline {Checkout.QUICK}", 0)
    assert "No note" in pipeline(checkout, gitlab, "", 0, BULWARK_COMMAND="check", BULWARK_ARGS="", GITLAB_TOKEN="")
    assert gitlab.requests == []


def test_a_fork_is_gated_only_in_the_fork(checkout, gitlab):
    base, fork = regress(checkout), {"CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "99"}
    assert "fork" in pipeline(checkout, gitlab, base, 2, **fork)
    assert not (checkout.folder / ".bulwark").exists()
    pipeline(checkout, gitlab, base, 1, **fork, CI_PROJECT_ID="99", GITLAB_TOKEN="")
    assert gitlab.requests == []


@pytest.mark.parametrize("name", ["COMMAND", "TARGET", "BASE", "TRAFFIC", "ARGS"])
def test_a_bad_variable_fails_the_job_and_reaches_no_shell(checkout, gitlab, name):
    pipeline(checkout, gitlab, checkout.git("rev-parse", "HEAD"), 2, **{f"BULWARK_{name}": SHELL})


def test_an_inconclusive_gate_is_reported_and_fails_the_job(checkout, github, slack):
    dud = '\n[[faults]]\nname = "dud"\non = "lookup_order"\nwhen = "false"\nsteps = [{ do = "disconnect" }]\n'
    checkout.write("bot/bulwark.toml", checkout.read("bot/bulwark.toml") + dud)
    inputs = {"args": "--fault dud --trials 10", "slack-webhook": slack.url}
    job = act(checkout, github, pull_request(checkout.push("dud")), 2, inputs)
    shown = [*github.bodies(), job.summary(), json.dumps(slack.messages)]
    assert ["INCONCLUSIVE" in text for text in shown] == [True] * 3, job.log
    assert ElementTree.parse(job.outputs["junit"]).find(".//failure") is not None
