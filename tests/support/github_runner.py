"""Plays GitHub's runner: it reads the real YAML and runs its scripts.

Of other people's actions it has only rough models: a checkout, artifacts, and a cache that always holds the program.
"""

import fnmatch
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from support.mock_hosts import SECRET
from support.project import REPOSITORY
from support.workflow_files import OURS, bash, load, script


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
