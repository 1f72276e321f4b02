"""The base class of faults and fixes."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bulwark._messages import Endpoint
from bulwark.layer import _control
from bulwark.layer._about import About
from bulwark.layer._exchange import Exchange
from bulwark.layer._response import Response


@dataclass(frozen=True)
class Setup:
    """Where a layer finds itself.

    Attributes:
        endpoints: Every endpoint of the target.
        bound: Those whose requests are routed to this layer.
        on_task: Whether its `on` includes `task`.
        deadline_ms: The time that the agent's run may take.
        max_body_bytes: The largest body that the layer may send.
    """

    endpoints: tuple[Endpoint, ...]
    bound: tuple[Endpoint, ...]
    on_task: bool
    deadline_ms: int
    max_body_bytes: int


@dataclass(frozen=True)
class Outcome:
    """How the agent's run ended. `text` is the cause if it crashed or was stopped, and otherwise the answer."""

    kind: Literal["answered", "crashed", "stopped", "handed-off"]
    text: str


class Layer:
    """One fault or fix, for one run of the agent. A component holds each one that its entry file defines or imports.

    Make a subclass a dataclass to configure it: its fields are read from the manifest's `with` table.
    """

    about: ClassVar[About]

    def start(self, setup: Setup) -> None:
        """Makes the layer's state. It also runs once before any trial, where a ConfigError shows its line."""

    async def on_task(self, task: str) -> str:
        """Sees or rewrites the task before the agent starts, and again for each later turn."""
        return task

    async def handle(self, exchange: Exchange) -> Response:
        """Serves one request to an endpoint that the layer is bound to. Several may be in progress at once.

        It is never cancelled, even if its caller gives up.
        """
        return await _control.next(exchange.request)

    async def on_outcome(self, outcome: Outcome) -> Outcome:
        """Sees or replaces the outcome. It is not called for a trial that was cut off."""
        return outcome
