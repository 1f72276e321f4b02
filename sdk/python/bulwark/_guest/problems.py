"""Tells the failures that are due to the build or to Wasm from the program's own."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import NoReturn

PREFIX = "bulwark-build-problem: "
MAX_CAUSE_CHARS = 400
# Modules that have fewer functions in Wasm.
_PARTIAL = {"_thread", "hashlib", "os", "select", "signal", "socket", "ssl", "time"}
# Modules that try programs and sockets to describe the machine, and do without.
_PROBERS = {"platform", "uuid"}

project_files: frozenset[str] = frozenset()
# Libraries try what the platform can do as they are imported. The build is one long import.
_probing = 1


def start_trial() -> None:
    global _probing
    _probing = 0


@contextmanager
def probing() -> Iterator[None]:
    global _probing
    _probing += 1
    try:
        yield
    finally:
        _probing -= 1


def report(problem: str) -> None:
    """Ends the run with no verdict, whatever the program does next."""
    # Not through sys.stderr, which the program may have replaced.
    os.write(2, f"\n{PREFIX}{one_line(problem)}\n".encode(errors="replace"))


def lacks(problem: str) -> None:
    """Reports something that the running code needs, unless it is only probing."""
    stack = list(traceback.walk_stack(sys._getframe()))
    if not _probing and not any(frame.f_globals.get("__name__") in _PROBERS for frame, _ in stack):
        report(problem + _place(stack))


def cause(error: BaseException) -> str:
    """One line on an uncaught exception, which is reported too if it is not the program's fault."""
    line = describe(error) + _place(list(traceback.walk_tb(error.__traceback__))[::-1])
    if reason := _blame(error):
        report(f"{line}; {reason}")
    return line


def trap(error: BaseException) -> NoReturn:
    """How a backend or a layer fails. The host quotes the end of stderr."""
    os.write(2, f"{cause(error)}\n".encode(errors="replace"))
    os.abort()


def describe(error: BaseException) -> str:
    while (members := getattr(error, "exceptions", None)) and isinstance(members, tuple):  # A task group's.
        error = members[0]
    try:
        message = one_line(str(error))
    except Exception:
        message = ""
    if len(message) > MAX_CAUSE_CHARS:
        message = message[:MAX_CAUSE_CHARS] + "…"
    return type(error).__name__ + (f": {message}" if message else "")


def one_line(text: str) -> str:
    return " ".join(text.split())


def _place(innermost_first: list[tuple[FrameType, int]]) -> str:
    for frame, line in innermost_first:
        if frame.f_code.co_filename in project_files:
            return f" ({frame.f_code.co_filename[1:]}:{line})"
    return ""


def _blame(error: BaseException) -> str | None:
    if isinstance(error, ImportError):
        return "the component does not have that"
    if getattr(error, "sqlite_errorname", None) == "SQLITE_CANTOPEN":
        return "a component has no disk for a database"
    if not isinstance(error, AttributeError):
        return None
    if isinstance(error.obj, ModuleType) and error.obj.__name__ in _PARTIAL:
        return "Python has no such thing in Wasm"
    pydantic = sys.modules.get("pydantic")
    kind = error.obj if isinstance(error.obj, type) else type(error.obj)
    if pydantic and (
        error.obj is pydantic or (issubclass(kind, pydantic.BaseModel) and (error.name or "").startswith("model_"))
    ):
        return "a component has pydantic 1, since pydantic 2 has no Wasm build"
    return None
