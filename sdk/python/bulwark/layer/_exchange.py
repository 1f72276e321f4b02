"""One request, and whoever waits for its answer."""

from collections.abc import Awaitable, Callable, Sequence

from bulwark import trial
from bulwark._messages import Request, Route
from bulwark.layer._control import acted_on


class Exchange:
    """Has the `request` as it reached this layer, which the layer may change, and the `route` that it matched."""

    def __init__(self, request: Request, route: Route, chooser: Callable[[str, list[float]], int]) -> None:
        self.request = request
        self.route = route
        self._chooser = chooser
        self._follow_ups: list[Awaitable[object]] = []

    def choose(self, label: str, weights: Sequence[float]) -> int:
        """A recorded choice about this request. The first option should be the uneventful one."""
        return self._chooser(label, trial.checked_weights(label, weights))

    def fires(self, rate: float) -> bool:
        """Whether a fault strikes this request. `bulwark explore` steers this draw."""
        return self.choose(trial.FIRES, trial.odds(trial.FIRES, rate)) == 1

    def acted(self, what: str) -> None:
        """Records that a fault struck, or a fix stepped in. A fault that never calls this has not fired."""
        acted_on(self.route.endpoint, what)

    def afterwards(self, work: Awaitable[object]) -> None:
        """Runs `work` once the answer has been sent. The trial waits for it, as it does not for a loose task."""
        self._follow_ups.append(work)


async def follow_up(exchange: Exchange) -> None:
    for work in exchange._follow_ups:
        await work
