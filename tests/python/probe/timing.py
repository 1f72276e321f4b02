import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any


def timed(work: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    """What came of some work, plain or async, or the name of its exception; and how long it took."""
    started = time.monotonic()
    try:
        result = work(*arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except Exception as error:
        result = type(error).__name__
    return {"result": result, "ms": round((time.monotonic() - started) * 1000)}
