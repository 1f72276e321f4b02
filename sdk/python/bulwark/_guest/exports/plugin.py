"""What backends and layers share: their classes, and the contract's HTTP values."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from componentize_py_types import Err  # type: ignore[import-not-found]
from wit_world.imports import trial as host_trial  # type: ignore[import-not-found]
from wit_world.imports import types

from bulwark import trial
from bulwark._guest import problems
from bulwark._messages import Effect, Headers, Request, Route, status_code

P = ParamSpec("P")
T = TypeVar("T")

EFFECTS: dict[Any, Effect] = {types.Effect.READ: "read", types.Effect.WRITE: "write", types.Effect.MODEL: "model"}


def prepare() -> None:
    trial.attach(host_trial)


def trapping(export: Callable[P, T]) -> Callable[P, T]:
    """Has an uncaught exception end the instance with one line, in place of componentize-py's panic."""

    @functools.wraps(export)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return export(*args, **kwargs)
        except Err:
            raise
        except BaseException as error:
            problems.trap(error)

    return guarded


def subclasses(module: ModuleType, base: Any) -> list[Any]:
    """Those that a module defines or imports, in order."""
    found = (value for value in vars(module).values() if isinstance(value, type) and value is not base)
    return list(dict.fromkeys(kind for kind in found if base in kind.__mro__))


def request_in(request: Any) -> Request:
    return Request(request.service, request.method, request.path, headers=request.headers, body=request.body)


def request_out(request: Request) -> Any:
    # Its fields may have been set to anything since it was made, and a wrong type would trap with no explanation.
    checked = Request(
        str(request.service), request.method, str(request.path), headers=request.headers, body=request.body
    )
    return types.Request(checked.service, checked.method, checked.path, checked.headers.pairs(), checked.body)


def route_in(route: Any) -> Route:
    return Route(route.endpoint, EFFECTS[route.effect], dict(route.params))


def head_out(status: int, headers: Headers) -> Any:
    return types.Head(status_code(status), Headers(headers).pairs())


def expect(value: object, kind: type[T], source: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{source} must return a {kind.__name__}, not {type(value).__name__}")
    return value
