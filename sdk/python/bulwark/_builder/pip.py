"""pip, which knows the user's index and credentials."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from bulwark._builder.requirements import Requirements
from bulwark._guest.plan import BuildError

PYTHON_VERSION = "3.14"
_PURE = ("--only-binary", ":all:", "--platform", "any", "--python-version", PYTHON_VERSION)


@dataclass(frozen=True)
class Release:
    """What a native install would get."""

    version: str
    # A requirement that gets exactly this.
    pin: str
    is_compiled: bool


class Pip:
    def __init__(self, requirements: Requirements, scratch: Path) -> None:
        self._requirements, self._scratch = requirements, scratch

    def resolve(self) -> dict[str, Release]:
        """Chooses versions as for this machine, so that the component runs the code that a native agent would."""
        lines = {
            "wanted.txt": [f"{item.requirement} {item.options}" for item in self._requirements.wanted],
            "constraints.txt": self._requirements.constraints,
        }
        for name, content in lines.items():
            (self._scratch / name).write_text("\n".join(content), encoding="utf-8-sig")
        files = ["--requirement", "wanted.txt", "--constraint", "constraints.txt", "--report", "report.json"]
        self._check(self._run("install", "--dry-run", "--ignore-installed", *files))
        report = json.loads((self._scratch / "report.json").read_text(encoding="utf-8"))
        return {canonicalize_name(item["metadata"]["name"]): _release(item) for item in report["install"]}

    def wheels(self, pins: list[str]) -> list[Path]:
        """This machine's wheels, which are built if there is only source."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        if pins:
            self._check(self._run("wheel", "--no-deps", "--wheel-dir", str(folder), *pins))
        return sorted(folder.glob("*.whl"))

    def pure_wheel(self, requirement: str) -> Path | None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        ran = self._run("download", "--no-deps", *_PURE, "--dest", str(folder), requirement)
        # pip says this of an index that it could not reach too, but only after retrying.
        if "No matching distribution" in ran.stderr and "Retrying" not in ran.stderr:
            return None
        self._check(ran)
        return next(folder.glob("*.whl"))

    def _run(self, verb: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
        quiet = ["--disable-pip-version-check", "--no-input", "--no-color", "--quiet"]
        return subprocess.run(
            [sys.executable, "-I", "-m", "pip", verb, *quiet, *self._requirements.pip_options, *arguments],
            cwd=self._scratch,
            env=os.environ | {"PIP_USER": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )

    def _check(self, ran: "subprocess.CompletedProcess[str]") -> None:
        if ran.returncode == 0:
            return
        lines = [line.strip() for line in ran.stderr.splitlines() if line.strip()]
        errors = [line[6:].strip() for line in lines if line.upper().startswith("ERROR:")]
        # The others list every version, or point to pip's manual.
        brief = [line for line in errors if not line.startswith(("Could not find", "Ignored", "ResolutionImpossible"))]
        cause = next(iter(brief or errors or lines[-1:]), f"exit {ran.returncode}")[:400]
        unreachable = "Retrying" in ran.stderr
        raise BuildError(
            f"{self._requirements.shown}: pip cannot install it: {cause}",
            "pip could not reach its index; check the network" if unreachable else "check the names and versions in it",
        )


def is_pure(wheel_name: str) -> bool:
    return wheel_name.endswith("-none-any.whl")


def _release(item: dict[str, Any]) -> Release:
    name, version, source = item["metadata"]["name"], item["metadata"]["version"], item["download_info"]
    url = source["url"]
    is_compiled = url.endswith(".whl") and not is_pure(url)
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := source.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return Release(version, f"{name} @ {url}" if item["is_direct"] else f"{name}=={version}", is_compiled)
