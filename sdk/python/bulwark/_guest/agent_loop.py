"""An agent's asyncio: the standard loop, waiting on WASI's pollables in place of file descriptors."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, Protocol

from wit_world.imports import monotonic_clock, poll  # type: ignore[import-not-found]

from bulwark._guest import guards, problems
from bulwark._guest.loop import ThreadlessLoop

# Longer than any trial, and short enough for the host's timers.
_MAX_WAIT_S = 30 * 86_400


class Source(Protocol):
    # None once it is closed.
    pollable: Any


def ready(pollables: list[Any], timeout: float | None) -> list[int]:
    """Blocks until some are ready, and gives their indices; none if the time ran out."""
    if timeout is None and not pollables:
        guards.wait_forever()
    if timeout is None:
        return sorted(poll.poll(pollables))
    if timeout <= 0:
        return [index for index, pollable in enumerate(pollables) if pollable.ready()]
    # Rounded first, or 0.1 + 0.2 would wait for the clock's next millisecond.
    nanoseconds = max(math.ceil(round(min(timeout, _MAX_WAIT_S) * 1e9, -2)), 1)
    with monotonic_clock.subscribe_duration(nanoseconds) as timer:
        return sorted(index for index in poll.poll([*pollables, timer]) if index < len(pollables))


async def readable(source: Source, timeout: float | None) -> bool:
    """Waits for a source. False if the time ran out."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, AgentLoop)
    woken: asyncio.Future[bool] = loop.create_future()
    timer = None if timeout is None else loop.call_later(timeout, _wake, woken, False)
    loop.waiting[woken] = source
    try:
        return await woken
    finally:
        del loop.waiting[woken]
        if timer:
            timer.cancel()


def _wake(future: "asyncio.Future[bool]", result: bool) -> None:
    if not future.done():
        future.set_result(result)


class AgentLoop(ThreadlessLoop):
    def __init__(self) -> None:
        super().__init__()
        self.waiting: dict[asyncio.Future[bool], Source] = {}

    def select(self, timeout: float | None) -> None:
        waiting = [(future, source.pollable) for future, source in self.waiting.items() if not future.done()]
        woken = [future for future, pollable in waiting if pollable is None]
        if not woken:
            woken = [waiting[index][0] for index in ready([pollable for _, pollable in waiting], timeout)]
        for future in woken:
            _wake(future, True)

    def run_without_thread(self, function: Callable[[], object]) -> object:
        """A call that waits holds up the loop. That matters only if it held something back."""
        started = self.time()
        busy = bool(self._ready) or any(not future.done() for future in self.waiting)
        try:
            return function()
        finally:
            now = self.time()
            if now > started and (busy or any(timer.when() < now for timer in self.timers())):
                problems.lacks("it waits in a thread while other tasks are due, and a component has no threads")


def install() -> None:
    events: Any = asyncio.events

    class Policy(events._BaseDefaultEventLoopPolicy):  # type: ignore[misc]
        _loop_factory = AgentLoop

    events._set_event_loop_policy(Policy())
