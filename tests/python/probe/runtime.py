"""What Python itself does in a component."""

import asyncio
import datetime
import fractions
import importlib
import importlib.metadata
import inspect
import os
import random
import threading
import time
import uuid
import zoneinfo
from pathlib import Path
from typing import Any

import anyio
import bulwark
import httpx2
from dotenv import load_dotenv  # type: ignore[import-not-found,unused-ignore]
from timing import timed

URL = os.environ["WEB_URL"]
AT_THE_TOP = {"today": datetime.date.today().isoformat(), "random": [random.random(), str(uuid.uuid4())]}
turns = 0


@bulwark.tool(effect="read")
def weather(city: str) -> dict[str, str]:
    raise AssertionError("a trial must not run the function")


@bulwark.tool(name="weather")
async def weather_async(city: str) -> dict[str, str]:
    raise AssertionError("a trial must not run the function")


async def at_once() -> list[int]:
    async with httpx2.AsyncClient() as client:
        replies = await asyncio.gather(*(client.get(f"{URL}/plain?q=x") for _ in range(5)))
    return [reply.status_code for reply in replies]


async def cancelled() -> None:
    async with httpx2.AsyncClient(timeout=None) as client:
        await asyncio.wait_for(client.get(f"{URL}/hangs"), 30)


async def in_a_thread() -> int:
    await asyncio.to_thread(time.sleep, 1)
    return await anyio.to_thread.run_sync(len, "four")


def late_imports() -> list[str]:
    part, standard = "greeting", "color" + "sys"
    return [
        importlib.import_module(f"plugins.{part}").TEXT,
        importlib.import_module(standard).__name__,
        "é".encode("cp1252").hex(),
        datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).strftime("%z"),
        importlib.metadata.version("httpx2"),
        inspect.getsource(turn).split()[1],
    ]


def probing() -> str:
    try:
        import ctypes
    except ImportError:
        return "did without"
    return ctypes.__name__


def probe() -> dict[str, Any]:
    works: dict[str, Any] = {
        "sleep": lambda: time.sleep(3600),
        "event": lambda: threading.Event().wait(5),
        "at_once": at_once,
        "cancelled": cancelled,
        "in_a_thread": in_a_thread,
        "tool": lambda: weather("Paris"),
        "async_tool": lambda: weather_async("Oslo"),
        "late_imports": late_imports,
        "probing": probing,
        "own_module": lambda: hasattr(fractions, "OURS"),
        "file": lambda: (Path(__file__).parent / "data" / "hours.txt").read_text(),
        "dotenv": load_dotenv,
        "no_such_file": lambda: Path("nowhere.txt").read_text(),
    }
    return AT_THE_TOP | {name: timed(work) for name, work in works.items()}


def turn() -> int:
    global turns
    turns += 1
    return turns
