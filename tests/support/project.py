"""Runs `bulwark` in a project's folder, and names the paths in this repository that tests read."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"
STAND_INS = REPOSITORY / "scripts" / "stand-ins.py"


class Project:
    """A folder with an agent in it."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def edit(self, old, new):
        manifest = self.read("bulwark.toml")
        assert old in manifest
        self.write("bulwark.toml", manifest.replace(old, new, 1))

    def run(self, arguments, code, *, world=None, task="", env=None, prefix=()):
        """With a `world`, its stand-ins play the internet."""
        behind = [sys.executable, STAND_INS, world, "--"] if world else []
        ran = subprocess.run(
            [*prefix, *behind, "bulwark", *shlex.split(arguments)],
            cwd=self.folder,
            env=os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | (env or {}),
            input=task,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran

    def json(self, arguments, code, **options):
        verb, _, rest = arguments.partition(" ")
        return json.loads(self.run(f"{verb} --json {rest}", code, **options).stdout)

    def on_disk(self):
        return "".join(path.read_text(errors="replace") for path in self.folder.rglob("*") if path.is_file())

    def processes(self):
        """The command lines of the processes that run in this folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "cwd").readlink().is_relative_to(self.folder):
                    found.append((process / "cmdline").read_text())
        return found
