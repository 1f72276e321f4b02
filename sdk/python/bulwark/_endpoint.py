"""What one function sends to Bulwark and makes of the answers, apart from any I/O."""

import inspect
import json
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn
from urllib.parse import quote

from bulwark._arguments import request_body
from bulwark._encode import NoJsonForm, dumps, encode
from bulwark._errors import ToolError
from bulwark._http import Response
from bulwark._raised import describe, revive
from bulwark._rebuild import rebuild

FUNCTIONS = "functions.invalid"
RECORDER = "recorder.invalid"


class Endpoint:
    def __init__(self, function: Callable[..., Any], name: str, effect: str | None, skip: Collection[str]) -> None:
        self.name = name
        self.path = "/" + quote(name, safe="")
        self._effect = effect
        self._skip = skip
        self._signature = inspect.signature(function)
        self._namespace = getattr(inspect.unwrap(function), "__globals__", {})
        parameters = self._signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not takes_any and (unknown := sorted(set(skip) - set(parameters))):
            raise ValueError(f"tool {name} has no parameter {unknown[0]!r} to skip")

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        return request_body(bound, self._skip)

    def result(self, response: Response) -> Any:
        """Returns or raises what the response stands for."""
        status, text = response.status, response.body.decode(errors="replace")
        succeeded = 200 <= status < 300
        try:
            data = json.loads(response.body.decode(), parse_constant=_refuse)
        except (ValueError, RecursionError):
            if succeeded:
                raise ToolError(f"{self.name} answered with a body that is not JSON", status, text) from None
            data = None
        if succeeded:
            return rebuild(data, self._signature.return_annotation, self._namespace)
        match data:
            case {"raised": {"type": str(kind), "message": str(message)}} if status == 500:
                error = revive(kind, message)
                raise ToolError(message, status, text) if error is None else error
        raise ToolError(f"{self.name} failed with status {status}: {text[:200]}", status, text)

    def returned(self, request: str, value: object, started: float) -> str:
        try:
            return self._record(request, 200, encode(value), started)
        except NoJsonForm as error:
            raise TypeError(f"Bulwark cannot record what the tool {self.name} returned: {error}") from None

    def raised(self, request: str, error: Exception, started: float) -> str:
        return self._record(request, 500, describe(error), started)

    def check_recorded(self, response: Response) -> None:
        if not 200 <= response.status < 300:
            text = response.body.decode(errors="replace")
            raise ToolError(f"Bulwark did not record the call to {self.name}: {text[:200]}", response.status, text)

    def _record(self, request: str, status: int, response: object, started: float) -> str:
        latency_ms = round((time.monotonic() - started) * 1000)
        return dumps(
            {
                "url": f"http://{FUNCTIONS}{self.path}",
                "request": request,
                "status": status,
                "response": dumps(response),
                "latency_ms": latency_ms,
                "effect": self._effect,
            }
        )


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
