"""A git checkout with a bare remote, kept apart from the real CI and the developer's settings."""

import os
import re
import shutil
import subprocess

from support.mock_hosts import SECRET
from support.project import REPOSITORY, Project


def isolate(monkeypatch):
    """Takes the real CI's variables and the developer's git settings away, so that only stand-ins are reached."""
    for name in list(os.environ):
        if re.fullmatch(r"(GITHUB|GH|GITLAB|CI|GIT|SLACK|DISCORD|OTEL|NEATLOGS|RUNNER)(_.*)?", name):
            monkeypatch.delenv(name)
    settings = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "NO_PROXY": "127.0.0.1"}
    for name, value in (settings | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)


def git(folder, *arguments):
    ran = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.rstrip("\n")


class Checkout(Project):
    """A repository on `main` with RefundBot in its folder `bot`, and a bare `remote` that is its `origin`."""

    # One fault, which Blue's first proposal mends.
    QUICK = "--fault rate-limit --trials 40"
    FIX = f"{QUICK} --slo 0.8"

    def __init__(self, parent):
        super().__init__(parent / "my shop é")
        self.remote = parent / "remote.git"
        (self.folder / "bot").mkdir(parents=True)
        for name in ("bulwark.toml", "agent.wasm", "backend.wasm"):
            shutil.copy(REPOSITORY / "targets" / "refundbot" / name, self.folder / "bot")
        self.replace('source = ["agent/src"]\n', "")
        self.write(".gitignore", ".bulwark/\n")
        git(parent, "init", "--quiet", "--bare", "--initial-branch=main", self.remote)
        self.git("init", "--quiet", "--initial-branch=main")
        self.git("config", "user.name", "Ada")
        self.git("config", "user.email", "ada@example.com")
        self.git("remote", "add", "origin", self.remote)
        self.push("Add RefundBot")

    def git(self, *arguments):
        return git(self.folder, *arguments)

    def push(self, subject):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        self.git("push", "--quiet", "origin", "HEAD")
        return self.git("rev-parse", "HEAD")

    def replace(self, old, new):
        manifest = self.read("bot/bulwark.toml")
        assert old in manifest
        (self.folder / "bot/bulwark.toml").write_text(manifest.replace(old, new, 1), encoding="utf-8")

    def run_folders(self):
        return list(self.folder.glob(".bulwark/runs/*"))

    BACKOFF = '[[fixes]]\nuse = "backoff"\non = "lookup_order"\nwith.attempts = 8\nwith.base_ms = 10\n\n[[candidates]]'

    def harden(self):
        """Makes RefundBot outlast `rate-limit`."""
        self.replace("[[candidates]]", self.BACKOFF)

    def weaken(self):
        self.replace(self.BACKOFF, "[[candidates]]")

    def run(self, arguments, code, **options):
        ran = super().run(arguments, code, **options)
        assert SECRET not in ran.stdout + ran.stderr
        return ran


# The flags for a short attack, and for a short run of `fix`, on the target in a `Checkout`.
QUICK, FIX = f"--target bot {Checkout.QUICK}", f"--target bot {Checkout.FIX}"
