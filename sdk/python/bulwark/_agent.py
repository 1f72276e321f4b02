"""The decorator that marks an agent's entry function."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

R = TypeVar("R", bound=str | Awaitable[str], covariant=True)
Runner = Callable[[Coroutine[Any, Any, object]], object]


class Agent(Generic[R]):
    """A function from a task to an answer. Calling it calls the function."""

    def __init__(self, function: Callable[[str], R]) -> None:
        name = getattr(function, "__name__", repr(function))
        try:
            inspect.signature(function).bind("")
        except TypeError:
            raise TypeError(f"the agent {name} must be a function that takes one argument, the task") from None
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, task: str) -> R:
        return self._function(task)

    def main(self) -> None:
        """Runs as a program: the task is stdin, and the answer is stdout.

        What the agent prints goes to stderr, so that the answer is the same as a component's.
        """
        task = sys.stdin.buffer.read().decode()
        with contextlib.redirect_stdout(sys.stderr):
            text = answer(self, task, _run_natively)
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
        sys.stdout.buffer.flush()


def agent(function: Callable[[str], R]) -> Agent[R]:
    """Marks the function, plain or async, that `bulwark build` exports. To run the file natively too, end it with:

    if __name__ == "__main__":
        run.main()
    """
    return Agent(function)


def answer(function: Callable[[str], object], task: str, runner: Runner) -> str:
    """Calls an entry function, and has `runner` finish it if it is async."""
    result = function(task)
    if inspect.isawaitable(result):
        result = runner(_finish(result))
    if not isinstance(result, str):
        raise TypeError(f"an agent must return its answer as a str, not {type(result).__name__}")
    return result


async def _finish(work: Awaitable[object]) -> object:
    return await work


def _run_natively(work: Coroutine[Any, Any, object]) -> object:
    import asyncio  # Slow to import, and a plain agent never gets here.

    return asyncio.run(work)
