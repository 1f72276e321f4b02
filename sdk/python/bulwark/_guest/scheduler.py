"""A layer's asyncio, on the component model's async calls.

componentize-py's own loop has no timers or cancellation, and a request cannot wake another. So three of its functions
are replaced, to run every call of an instance on one standard loop. The host calls back into one export at a time,
and only that export may give its result; when it finishes the work of another, it rings that one's doorbell.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import componentize_py_async_support as support  # type: ignore[import-not-found]
import componentize_py_runtime as runtime  # type: ignore[import-not-found]
import wit_world  # type: ignore[import-not-found]
from componentize_py_types import Ok  # type: ignore[import-not-found]
from wit_world.imports import control  # type: ignore[import-not-found]

from bulwark._guest import problems
from bulwark._guest.loop import ThreadlessLoop

# From the component model's canonical ABI.
_EXIT, _WAIT = 0, 2
_SUBTASK_EVENT, _RETURNED = 1, 2
# Longer than any trial. A later timer is reached in steps.
_MAX_SLEEP_MS = 30 * 86_400_000


@dataclass(eq=False)
class _Export:
    """One call from the host. It lasts until it has returned and its own calls to the host have ended."""

    index: int
    borrows: int
    task: "asyncio.Task[object]"
    waitable_set: int = field(default_factory=runtime.waitable_set_new)
    waiting: dict[int, Callable[[int], None]] = field(default_factory=dict)

    def wait_for(self, waitable: int, then: Callable[[int], None]) -> None:
        self.waiting[waitable] = then
        runtime.waitable_join(waitable, self.waitable_set)


class LayerLoop(ThreadlessLoop):
    def __init__(self) -> None:
        super().__init__()
        self._open: list[_Export] = []
        self._current: _Export | None = None
        self._alarms_ms: set[int] = set()

    def time(self) -> float:
        return int(control.now_ms()) / 1000

    def is_running(self) -> bool:
        return True

    def select(self, timeout: float | None) -> None:
        """Waiting is returning to the host."""

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Ignores a broken connection that nobody waited for. Any other lost error would hide a bug in the layer."""
        error = context.get("exception")
        if error is not None and not isinstance(error, ConnectionError | TimeoutError):
            problems.trap(error)

    def first_poll(self, index: int, borrows: int, work: Coroutine[Any, Any, object]) -> int:
        export = _Export(index, borrows, self.create_task(work))
        self._open.append(export)
        return self._resume(export)

    def callback(self, event: int, waitable: int, status: int) -> int:
        export: _Export = runtime.context_get()
        runtime.context_set(None)
        if waitable in export.waiting and (event != _SUBTASK_EVENT or status == _RETURNED):
            runtime.waitable_join(waitable, 0)
            export.waiting.pop(waitable)(status)
        return self._resume(export)

    async def await_result(self, started: Any) -> Any:
        """Waits for a call to the host. That cannot be cancelled, so one that nobody waits for runs on unheard."""
        if isinstance(started, Ok):
            return started.value
        assert self._current, "only an export runs the loop"
        subtask, promise = started.value
        future = self.create_future()

        def finish(status: int) -> None:
            runtime.subtask_drop(subtask)
            result = runtime.promise_get_result(status, promise)
            if not future.cancelled():
                future.set_result(result)

        self._current.wait_for(subtask, finish)
        return await future

    def _resume(self, export: _Export) -> int:
        self._current = export
        self._run_until_idle()
        self._current = None
        for finished in [other for other in self._open if other.task.done()]:
            self._open.remove(finished)
            if finished is export:
                _give_result(export)
            else:
                _ring(finished)
        if export not in self._open and not export.waiting:
            runtime.waitable_set_drop(export.waitable_set)
            return _EXIT
        runtime.context_set(export)
        return _WAIT | export.waitable_set << 4

    def _run_until_idle(self) -> None:
        while self._ready:
            self._run_once()  # type: ignore[attr-defined]
            if not self._ready:
                self._set_alarm()

    def _set_alarm(self) -> None:
        """Has the host wake the loop for its first timer."""
        if timers := self.timers():
            due_ms = math.ceil(round(min(min(timers).when() * 1000, control.now_ms() + _MAX_SLEEP_MS), 3))
            if due_ms < min(self._alarms_ms, default=math.inf):
                self._alarms_ms.add(due_ms)
                self.create_task(self._alarm(due_ms))

    async def _alarm(self, due_ms: int) -> None:
        await control.sleep(max(due_ms - control.now_ms(), 0))
        self._alarms_ms.remove(due_ms)


def _give_result(export: _Export) -> None:
    try:
        result = export.task.result()
    except BaseException as error:
        problems.trap(error)
    runtime.call_task_return(export.index, export.borrows, Ok(result))


def _ring(export: _Export) -> None:
    """Gets the host to call back into `export`, by completing a read that it waits for."""
    writer, reader = wit_world.u8_future(int)
    writer.finalizer.detach()
    reader.finalizer.detach()
    waitable, promise = runtime.future_read(reader.type_, reader.handle).value

    def answer(status: int) -> None:
        runtime.promise_get_result(status, promise)
        runtime.future_drop_readable(reader.type_, reader.handle)
        _give_result(export)

    export.wait_for(waitable, answer)
    runtime.future_write(writer.type_, writer.handle, 0)
    runtime.future_drop_writable(writer.type_, writer.handle)


def install() -> None:
    loop = LayerLoop()
    support.first_poll, support.callback, support.await_result = loop.first_poll, loop.callback, loop.await_result
    asyncio.set_event_loop(loop)
    asyncio.events._set_running_loop(loop)
