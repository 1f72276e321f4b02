"""What the loops of agents and layers share."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from bulwark._guest import guards

_no_sockets = guards.refusal("it opens a socket through asyncio; in a component, async HTTP goes through httpx")
_no_processes = guards.refusal("it starts a process, which a component cannot")


class ThreadlessLoop(asyncio.BaseEventLoop):
    """asyncio's own scheduling, with no sockets, signals or threads. A subclass says how to wait."""

    _ready: deque[asyncio.Handle]
    _scheduled: list[asyncio.TimerHandle]

    def __init__(self) -> None:
        super().__init__()
        self._selector = self
        # Enough to absorb the rounding of floats, and well under the virtual clock's millisecond.
        self._clock_resolution = 1e-6

    def select(self, timeout: float | None) -> None:
        """Waits for up to `timeout` seconds, and schedules whatever became ready."""
        raise NotImplementedError

    def timers(self) -> list[asyncio.TimerHandle]:
        return [timer for timer in self._scheduled if not timer.cancelled()]

    def run_without_thread(self, function: Callable[[], object]) -> object:
        return function()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = self.create_future()

        def run() -> None:
            if future.cancelled():
                return
            try:
                future.set_result(self.run_without_thread(functools.partial(func, *args)))
            except Exception as error:
                future.set_exception(error)

        self.call_soon(run)
        return future

    def add_signal_handler(self, sig: int, callback: Any, *args: Any) -> None:  # type: ignore[override]
        """No signal ever comes."""

    def remove_signal_handler(self, sig: int) -> bool:
        return False

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        pass

    create_connection = create_server = create_unix_connection = getaddrinfo = _no_sockets
    subprocess_exec = subprocess_shell = _no_processes
