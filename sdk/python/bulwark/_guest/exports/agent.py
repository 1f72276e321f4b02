"""The `agent` world."""

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any

from componentize_py_types import Err  # type: ignore[import-not-found]

from bulwark._agent import answer
from bulwark._guest import adapters, agent_loop, importer, problems, tools
from bulwark._guest.plan import Plan

# `tools` is here to be in the snapshot, for `bulwark.tool`.
__all__ = ["WitWorld", "prepare", "tools"]

_plan: Plan


def prepare(plan: Plan) -> None:
    global _plan
    _plan = plan
    agent_loop.install()
    adapters.install()


class WitWorld:
    def run(self, task: str) -> str:
        try:
            function = getattr(importer.run_project(_plan.entry), _plan.function or "run", None)
            if not callable(function):
                problems.report(f"`{_plan.function}` in {_plan.entry} is not a function")
                raise TypeError(f"{_plan.function} is not a function")
            return _well_formed(answer(function, task, _run))
        except BaseException as error:
            raise Err(_well_formed(problems.cause(error))) from None


def _run(work: Coroutine[Any, Any, object]) -> object:
    asyncio.set_event_loop(_loop())
    return _loop().run_until_complete(work)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all turns, since locks and queues belong to the first loop that waits on them."""
    return asyncio.new_event_loop()


def _well_formed(text: str) -> str:
    """A lone surrogate would trap on its way out."""
    return text.encode(errors="replace").decode()
