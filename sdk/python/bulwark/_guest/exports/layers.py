"""The `layer` world."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any, TypeVar

import wit_world.exports  # type: ignore[import-not-found]
from componentize_py_types import Err  # type: ignore[import-not-found]
from wit_world.exports import middleware
from wit_world.imports import chain, control, expression  # type: ignore[import-not-found]

from bulwark import _config
from bulwark._guest import importer, problems, scheduler
from bulwark._guest.exports import plugin
from bulwark._guest.plan import Plan
from bulwark._messages import dump_json
from bulwark.layer import (
    About,
    ConfigError,
    Disconnected,
    Endpoint,
    Exchange,
    Layer,
    Outcome,
    Request,
    Response,
    Setup,
    _control,
    misconfigured,
)
from bulwark.layer._exchange import follow_up
from bulwark.layer._response import unread_body

__all__ = ["Middleware", "WitWorld", "prepare"]

T = TypeVar("T")

_OUTCOMES: dict[Any, Any] = {
    "answered": middleware.Outcome_Answered,
    "crashed": middleware.Outcome_Crashed,
    "stopped": middleware.Outcome_Stopped,
    "handed-off": middleware.Outcome_HandedOff,
}

_plan: Plan
_layer: Layer


def prepare(plan: Plan) -> None:
    global _plan
    _plan = plan
    plugin.prepare()
    scheduler.install()
    _control.attach(_Host())


class WitWorld:
    def doorbell(self, bell: object) -> None:
        """Never called. A world must name a future for the scheduler to be able to make one."""


class Middleware(wit_world.exports.Middleware):  # type: ignore[misc]
    @plugin.trapping
    def describe(self) -> list[Any]:
        return [_description(kind) for kind in _catalogue().values()]

    @plugin.trapping
    def check(self, setup: Any) -> Any:
        try:
            return _needs(type(_start(setup)))
        except ConfigError as error:
            raise Err(middleware.ConfigError(error.pointer, error.message)) from None

    @plugin.trapping
    def start(self, setup: Any) -> None:
        global _layer
        _layer = _start(setup)

    async def on_task(self, task: str) -> str:
        return plugin.expect(await _configured(_layer.on_task(task)), str, "on_task")

    async def handle(self, request: Any, route: Any, caller: Any) -> None:
        exchange = Exchange(plugin.request_in(request), plugin.route_in(route), caller.choose)
        await _configured(_answer(exchange, caller))
        # Unanswered, this breaks the connection, which must not wait for the follow-ups.
        caller.__exit__(None, None, None)
        exchange._chooser = _answered
        await _configured(follow_up(exchange))

    async def on_outcome(self, outcome: Any) -> Any:
        kind = next(kind for kind, case in _OUTCOMES.items() if isinstance(outcome, case))
        new = plugin.expect(await _configured(_layer.on_outcome(Outcome(kind, outcome.value))), Outcome, "on_outcome")
        if new.kind not in _OUTCOMES:
            raise ValueError(f"an outcome is one of {', '.join(_OUTCOMES)}, not {new.kind!r}")
        return _OUTCOMES[new.kind](str(new.text))


def _catalogue() -> dict[str, type[Layer]]:
    catalogue: dict[str, type[Layer]] = {}
    for kind in plugin.subclasses(importer.run_project(_plan.entry), Layer):
        # One with no `about` of its own is a base for others.
        if isinstance(vars(kind).get("about"), About) and catalogue.setdefault(kind.about.name, kind) is not kind:
            raise ValueError(f"{_plan.entry} has two layers called {kind.about.name}")
    if not catalogue:
        problem = f"{_plan.entry} has no subclass of Layer with `about = About.fault(...)` or `About.fix(...)`"
        problems.report(problem)
        raise TypeError(problem)
    return catalogue


def _description(kind: type[Layer]) -> Any:
    about = kind.about
    return middleware.Description(
        name=about.name,
        role=middleware.Role[about.role.upper()],
        summary=about.summary,
        advice=about.advice,
        config_schema=json.dumps(_config.schema(kind)),
        needs=_needs(kind),
        on=list(about.on),
        apis=list(about.apis),
        group=about.group,
    )


def _needs(kind: type[Layer]) -> Any:
    needs = middleware.Needs(0)
    if kind.on_task is not Layer.on_task:
        needs |= middleware.Needs.TASK
    if kind.on_outcome is not Layer.on_outcome:
        needs |= middleware.Needs.OUTCOME
    return needs


def _start(setup: Any) -> Layer:
    layer = _config.parse(_catalogue()[setup.name], json.loads(setup.config))
    endpoints = tuple(Endpoint(e.name, e.service, e.method, e.path, plugin.EFFECTS[e.effect]) for e in setup.endpoints)
    bound = tuple(endpoint for endpoint in endpoints if endpoint.name in setup.bound)
    layer.start(Setup(endpoints, bound, setup.on_task, setup.deadline_ms, setup.max_body_bytes))
    return layer


async def _configured(work: Awaitable[T]) -> T:
    try:
        return await work
    except ConfigError as error:
        misconfigured(error)


def _answered(label: str, weights: list[float]) -> int:
    raise RuntimeError(f"the choice {label!r} is about a request that has been answered; make it earlier")


async def _answer(exchange: Exchange, caller: Any) -> None:
    try:
        await _send(plugin.expect(await _layer.handle(exchange), Response, "handle"), caller)
    except Disconnected:
        return


async def _send(response: Response, caller: Any) -> None:
    head = plugin.head_out(response.status, response.headers)
    unread = unread_body(response)
    if response.is_whole:
        caller.respond(chain.Response(head, chain.Body_Whole(await response.read())))
    elif isinstance(unread, _Chunks) and (relayed := unread.give_up()):
        caller.respond(chain.Response(head, chain.Body_Streamed(relayed)))
    else:
        caller.begin(head)
        async for chunk in response.chunks():
            if not await caller.write(chunk):
                return
        caller.finish()


class _Chunks:
    """A body that the host holds. A read that is cancelled goes on, and the next one takes its chunk."""

    def __init__(self, chunks: Any) -> None:
        self._chunks = chunks
        self._reading: asyncio.Task[bytes | None] | None = None

    def give_up(self) -> Any:
        """The host's handle, unless a read has it."""
        if self._reading:
            return None
        chunks, self._chunks = self._chunks, None
        return chunks

    def __aiter__(self) -> "_Chunks":
        return self

    async def __anext__(self) -> bytes:
        if self._chunks is None:
            raise RuntimeError("this body has been sent already; to use a response twice, `read` it first")
        reading = self._reading = self._reading or asyncio.ensure_future(_read(self._chunks))
        # Unlike an `await` of the task, this does not pass on a cancellation.
        await asyncio.wait([reading])
        if self._reading is not reading:
            raise RuntimeError("two tasks are reading one body")
        self._reading = None
        if (chunk := reading.result()) is None:
            raise StopAsyncIteration
        return chunk


async def _read(chunks: Any) -> bytes | None:
    try:
        chunk: bytes | None = await chunks.read()
    except Err:
        raise Disconnected("the body broke off") from None
    return chunk


def _value(value: object) -> Any:
    if isinstance(value, Request):
        return expression.Value_Request(plugin.request_out(value))
    return expression.Value_Json(dump_json(value))


class _Host:
    now_ms = staticmethod(control.now_ms)
    unix_ms = staticmethod(control.unix_ms)
    run_id = staticmethod(control.run_id)
    stop = staticmethod(control.stop)
    acted = staticmethod(control.acted)
    misconfigured = staticmethod(control.misconfigured)

    def check_expression(self, source: str, variables: list[str]) -> list[str]:
        try:
            return list(expression.check(str(source), [str(name) for name in variables]))
        except Err as error:
            raise ValueError(error.value) from None

    def evaluate(self, source: str, variables: dict[str, object]) -> Any:
        try:
            return json.loads(expression.evaluate(str(source), [(key, _value(variables[key])) for key in variables]))
        except Err as error:
            raise ValueError(error.value) from None

    async def next(self, request: Request) -> Response:
        try:
            response = await chain.next(plugin.request_out(request))
        except Err:
            raise Disconnected("no response came") from None
        body = response.body.value if isinstance(response.body, chain.Body_Whole) else _Chunks(response.body.value)
        return Response(response.head.status, headers=response.head.headers, body=body)
