"""anyio keeps worker threads of its own. Its calls go to the loop instead, as asyncio's do."""

import asyncio
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any


def adapt(anyio: ModuleType) -> None:
    async def run_sync(function: Callable[..., Any], args: tuple[Any, ...], *_: Any, **options: Any) -> Any:
        return await asyncio.to_thread(function, *args)

    backend = importlib.import_module("anyio._backends._asyncio").AsyncIOBackend
    backend.run_sync_in_worker_thread = staticmethod(run_sync)
