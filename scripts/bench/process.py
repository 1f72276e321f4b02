"""Runs one whole process, and says what it cost."""

import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
STDERR_TAIL_CHARS = 2000


class Refusal(Exception):
    """Why a measure gives no figure."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


@dataclass(frozen=True)
class Run:
    stdout: str
    wall_s: float
    cpu_s: float
    """User and system time, with that of every descendant that was waited for."""
    peak_mib: float

    @property
    def json(self) -> Json:
        try:
            document: Json = json.loads(self.stdout)
        except ValueError:
            raise Refusal(f"a run printed no JSON: {self.stdout[:200]!r}") from None
        return document


def run(command: Sequence[str | Path], folder: Path, *, code: int = 0, stdin: str = "") -> Run:
    """Refuses any exit code but `code`."""
    # Files, since nothing drains a pipe during wait4.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        given.write(stdin.encode())
        given.seek(0)
        start = time.perf_counter()
        try:
            child = subprocess.Popen(command, cwd=folder, stdin=given, stdout=out, stderr=err)
        except OSError as error:
            raise Refusal(f"cannot run {command[0]}: {error.strerror}") from None
        _, status, usage = os.wait4(child.pid, 0)
        wall_s = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        stdout, stderr = out.read().decode(errors="replace"), err.read().decode(errors="replace")
    said = stderr[-STDERR_TAIL_CHARS:].strip()
    require(
        child.returncode == code,
        f"`{shlex.join(map(str, command))}` exited with {child.returncode}, not {code}\n{said}".strip(),
    )
    return Run(stdout, wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
