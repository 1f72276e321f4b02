"""Layers: async middleware between the agent and the backend. A fault breaks things, and a fix protects.

    @dataclass
    class RetryOnce(layer.Layer):
        about = layer.About.fix("retry-once", "Repeats a request whose connection broke.", on="read")
        wait_ms: int = 100

        async def handle(self, exchange: layer.Exchange) -> layer.Response:
            try:
                return await layer.next(exchange.request)
            except layer.Disconnected:
                exchange.acted("trying again")
                await layer.sleep_ms(self.wait_ms)
                return await layer.next(exchange.request)

Layers run on asyncio, in the trial's time, so its tasks, timeouts, locks and queues all work.
"""

from bulwark._config import ConfigError
from bulwark._messages import Endpoint, Headers, Request, Route
from bulwark.layer._about import About
from bulwark.layer._control import (
    acted,
    check_expression,
    evaluate,
    misconfigured,
    next,
    now_ms,
    run_id,
    sleep_ms,
    stop,
    timeout_ms,
    unix_ms,
)
from bulwark.layer._exchange import Exchange
from bulwark.layer._layer import Layer, Outcome, Setup
from bulwark.layer._response import Disconnected, Response
from bulwark.trial import chance, choose, fires, note, pick

__all__ = [
    "About",
    "ConfigError",
    "Disconnected",
    "Endpoint",
    "Exchange",
    "Headers",
    "Layer",
    "Outcome",
    "Request",
    "Response",
    "Route",
    "Setup",
    "acted",
    "chance",
    "check_expression",
    "choose",
    "evaluate",
    "fires",
    "misconfigured",
    "next",
    "note",
    "now_ms",
    "pick",
    "run_id",
    "sleep_ms",
    "stop",
    "timeout_ms",
    "unix_ms",
]
