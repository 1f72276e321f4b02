"""Finds the `bulwark` program, and spells its flags."""

import os
import shutil
import sysconfig
from collections.abc import Iterable

StrPath = str | os.PathLike[str]

HELD, BROKE, BAD_INPUT, FAILED = 0, 1, 2, 3


class BulwarkError(RuntimeError):
    """There is no verdict: the target or the call is wrong (`exit_code` 2), or Bulwark itself failed (3)."""

    def __init__(self, message: str, exit_code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def program() -> str:
    # The wheel puts it beside the interpreter, which need not be on PATH.
    name = os.environ.get("BULWARK_BIN") or shutil.which("bulwark", path=sysconfig.get_path("scripts")) or "bulwark"
    found = shutil.which(name)
    if found is None:
        raise BulwarkError(f"cannot find the program `{name}`: install Bulwark, or set BULWARK_BIN to its path")
    return os.path.abspath(found)


def require_verdict(exit_code: int, stderr: str) -> None:
    if exit_code not in (HELD, BROKE):
        message = stderr.strip() or f"bulwark ended with code {exit_code}"
        raise BulwarkError(message, BAD_INPUT if exit_code == BAD_INPUT else FAILED)


def listed(values: StrPath | Iterable[StrPath]) -> Iterable[StrPath]:
    return [values] if isinstance(values, str | os.PathLike) else values


def flag(name: str, values: Iterable[object]) -> list[str]:
    return [word for value in values if value is not None for word in (name, str(value))]
