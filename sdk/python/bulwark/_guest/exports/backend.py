"""The `backend` world."""

import inspect
import json
from typing import Any

from componentize_py_types import Err  # type: ignore[import-not-found]
from wit_world.exports import service  # type: ignore[import-not-found]

from bulwark import _config
from bulwark._encode import dumps, encode
from bulwark._guest import importer, problems
from bulwark._guest.exports import plugin
from bulwark._guest.plan import Plan
from bulwark.backend import Backend, ConfigError, Reply, Scenario

__all__ = ["Service", "prepare"]

_plan: Plan
_backend: Backend


def prepare(plan: Plan) -> None:
    global _plan
    _plan = plan
    plugin.prepare()


class Service:
    @plugin.trapping
    def setup(self, seeding: Any) -> Any:
        global _backend
        try:
            _backend = _config.parse(_backend_class(), json.loads(seeding.config))
            scenario = plugin.expect(_backend.setup(seeding.seed, seeding.task), Scenario, "setup")
        except ConfigError as error:
            raise Err(str(error)) from None
        task = None if scenario.task is None else plugin.expect(scenario.task, str, "setup, as its task,")
        return service.Scenario(task, dumps(encode(scenario.fixtures)))

    @plugin.trapping
    def serve(self, request: Any, route: Any, now_ms: int) -> Any:
        served = _backend.serve(plugin.request_in(request), plugin.route_in(route), now_ms)
        reply = plugin.expect(served, Reply, f"serve, for {route.endpoint},")
        chunks = [service.Chunk(chunk.delay_ms, chunk.data) for chunk in reply.chunks]
        return service.Reply(reply.delay_ms, plugin.head_out(reply.status, reply.headers), chunks, bool(reply.repeat))

    @plugin.trapping
    def ledger(self) -> str:
        return dumps(encode(_backend.ledger()))


def _backend_class() -> type[Backend]:
    found: list[type[Backend]] = plugin.subclasses(importer.run_project(_plan.entry), Backend)
    leaves = [kind for kind in found if not any(other is not kind and issubclass(other, kind) for other in found)]
    chosen = [kind for kind in leaves if kind.__module__ == _plan.entry] or leaves
    if len(chosen) == 1 and not inspect.isabstract(chosen[0]):
        return chosen[0]
    names = ", ".join(kind.__name__ for kind in chosen) or "none"
    problem = f"{_plan.entry} must have one subclass of Backend, with a `serve` method; it has {names}"
    problems.report(problem)
    raise Err(problem)
