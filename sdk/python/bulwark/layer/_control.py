"""What a layer asks of the host: the next layer, time, and the agent's run."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, NoReturn, Protocol, TypeVar

from bulwark._config import ConfigError
from bulwark._messages import Request
from bulwark.layer._response import Response

T = TypeVar("T")


class Host(Protocol):
    async def next(self, request: Request) -> Response: ...

    def now_ms(self) -> int: ...

    def unix_ms(self) -> int: ...

    def run_id(self) -> str: ...

    def stop(self, reason: str) -> None: ...

    def acted(self, endpoint: str | None, what: str) -> None: ...

    def misconfigured(self, pointer: str, reason: str) -> None: ...

    def check_expression(self, source: str, variables: list[str]) -> list[str]: ...

    def evaluate(self, source: str, variables: dict[str, object]) -> Any: ...


_attached: Host | None = None


def attach(host: Host | None) -> None:
    global _attached
    _attached = host


def _host() -> Host:
    if _attached is None:
        raise RuntimeError("a layer runs only inside Bulwark: make it a component with `bulwark build`")
    return _attached


async def next(request: Request) -> Response:
    """Sends a request towards the backend, and waits for the head of its response. Raises Disconnected if none comes.

    Call it any number of times, at once or in turn, for the request in hand or as a side call to any endpoint.
    Cancelling it ends the wait, but the request still lands.
    """
    return await _host().next(request)


async def sleep_ms(ms: float) -> None:
    """Waits: in virtual time in a hermetic trial, in real time elsewhere."""
    await asyncio.sleep(ms / 1000)


async def timeout_ms(ms: float, work: Awaitable[T]) -> T:
    """Cancels `work` and raises TimeoutError if it takes longer. A request that it sent still lands."""
    return await asyncio.wait_for(work, ms / 1000)


def now_ms() -> int:
    """The time since the agent's run began."""
    return _host().now_ms()


def unix_ms() -> int:
    """The date, which is virtual in a hermetic trial."""
    return _host().unix_ms()


def run_id() -> str:
    """Unique to this run in production. In trials it is a constant, since each has a world of its own."""
    return _host().run_id()


def stop(reason: str) -> None:
    """Ends the agent, with the outcome `stopped`. The layer itself runs on."""
    _host().stop(str(reason))


def acted(what: str) -> None:
    """Records that the layer acted on the task or the outcome. For a request, use `Exchange.acted`."""
    acted_on(None, what)


def acted_on(endpoint: str | None, what: str) -> None:
    _host().acted(endpoint, str(what))


def check_expression(source: str, variables: Iterable[str], pointer: str) -> list[str]:
    """Checks the CEL at `pointer` in the configuration, which may use only `variables`. Returns those that it reads."""
    try:
        return _host().check_expression(source, list(variables))
    except ValueError as error:
        raise ConfigError(pointer, str(error)) from None


def evaluate(source: str, /, **variables: object) -> Any:
    """Evaluates CEL as rules do, or raises ValueError. A variable is JSON data, or a Request."""
    return _host().evaluate(source, variables)


def misconfigured(error: ConfigError) -> NoReturn:
    """Reports a mistake in the configuration that only showed at run time. Raising the error does the same."""
    _host().misconfigured(error.pointer, error.message)
    raise error
