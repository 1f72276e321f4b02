"""Ways to fail: by what a component lacks, even where the error is swallowed, and by the agent's own fault."""

import asyncio
import importlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic
from timing import timed


class Order(pydantic.BaseModel):
    number: int


async def two_threads() -> None:
    await asyncio.gather(asyncio.to_thread(time.sleep, 1), asyncio.to_thread(time.sleep, 1))


def undeclared_package() -> Any:
    import not_a_requirement  # type: ignore[import-not-found]

    return not_a_requirement


def by_name(*parts: str) -> object:
    return importlib.import_module("".join(parts))


def crash() -> None:
    raise ValueError("two\nlines")


PROBES: dict[str, Callable[[], object]] = {
    "socket": lambda: timed(socket.socket),
    "thread": lambda: timed(threading.Thread(target=int).start),
    "two-threads": lambda: timed(two_threads),
    "process": lambda: timed(subprocess.run, ["true"]),
    "write": lambda: timed(Path("log.txt").write_text, "x"),
    "read": lambda: timed(Path("prompt.txt").read_text),
    "list": lambda: list(Path().glob("*.txt")),
    "package": lambda: timed(undeclared_package),
    "module": lambda: timed(by_name, "un", "reached"),
    "heavy": lambda: timed(by_name, "openai.resources.", "beta.threads.runs.runs"),
    "pydantic": lambda: Order(number=7).model_dump(),
    "crash": crash,
    "exit": lambda: sys.exit(3),
    "forever": lambda: asyncio.run(asyncio.Event().wait()),
}
