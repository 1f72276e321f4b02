"""The CI templates' files, and what the tests of both hosts do to run them."""

import json
import os
import re
import subprocess

import yaml

from support.mock_hosts import SECRET
from support.project import REPOSITORY

EXAMPLES = sorted((REPOSITORY / "integrations/github").glob("*.yml"))
ACTIONS = [REPOSITORY / "action.yml", *sorted(REPOSITORY.glob("integrations/github/*/action.yml"))]
TEMPLATE, NOTES = (REPOSITORY / f"integrations/gitlab/{name}.yml" for name in ("bulwark", "bulwark-notes"))
OURS = re.compile(r"OWNER/bulwark(\S*)@COMMIT")
HEAD = "a" * 40
# A shell that parses this leaves a file.
SHELL = "$(touch${IFS}parsed)`touch${IFS}parsed`;touch${IFS}parsed"


def load(file):
    return yaml.safe_load(file.read_text(encoding="utf-8"))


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


WORDS = "/merge\n\r/approve\n```\n/close\n@all &#64;all &commat;all _@all_ <!channel> [x](https://example.com) #12\x1b"


def printed(text):
    """As `--dry-run-notify` prints, with settings that it never has."""
    slack = {"blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": text}}] * 2, "channel": "general"}
    discord = {"content": "@everyone", "embeds": [{"color": -1}]}
    return f"slack: {json.dumps(slack)}\ndiscord: {json.dumps(discord)}\n"
