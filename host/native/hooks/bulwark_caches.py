"""Fills a template's caches, so that no trial has to.

SDKs work out how to check and convert each type when they first meet it, and keep that in an `lru_cache`. It can
take more time than all the rest of a trial. A call whose arguments are types alone gives the same result whenever it
is made, so the template makes the ones that the first trial made.
"""

import contextlib
import functools
import gc
import io
import pickle
import pkgutil
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

CACHED_FUNCTION = type(functools.lru_cache(len))


def is_type(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(is_type, value))
    return isinstance(value, type) or type(value).__module__ in {"typing", "types", "typing_extensions"}


def cached_calls(function: "Any") -> "Iterator[Call]":
    caches = (held for held in gc.get_referents(function) if type(held) is dict and held is not function.__dict__)
    for key in () if function.cache_parameters()["typed"] else next(caches, {}):
        if type(key) is tuple and key and is_type(key[0]):
            # A plain object stands between the positional arguments and the named ones.
            split = next((index for index, part in enumerate(key) if type(part) is object), len(key))
            yield function, key[:split], dict(zip(key[split + 1 :: 2], key[split + 2 :: 2]))  # noqa: B905


def calls_made() -> "Iterator[Call]":
    # Compiling a pattern gives the same result whenever it is done, too.
    for pattern in list(getattr(sys.modules.get("re"), "_cache", {})):
        yield sys.modules["re"].compile, pattern[1:], {}
    for one in gc.get_objects():
        if type(one) is CACHED_FUNCTION:
            yield from cached_calls(one)
        # Pydantic can put off building a model until it is first used.
        elif issubclass(type(one), type) and vars(one).get("__pydantic_complete__"):
            model: Any = one
            if vars(model).get("model_config", {}).get("defer_build"):
                yield model.model_rebuild, (), {}


def save(path: str, is_library: "Callable[[str], bool]") -> None:
    """Writes the cached calls that name nothing but the libraries' own functions and types."""

    # A cache around a class has that class's name, so it can be found only by the variable that holds it.
    holders = {
        id(value): f"{name}:{variable}"
        for name, module in sorted(sys.modules.items())
        for variable, value in list(getattr(module, "__dict__", {}).items())
        if type(value) is CACHED_FUNCTION and is_library(name)
    }

    class LibraryPickler(pickle.Pickler):
        def reducer_override(self, value: object) -> "Any":
            if id(value) in holders:
                return pkgutil.resolve_name, (holders[id(value)],)
            module = getattr(value, "__module__", None)
            if isinstance(module, str) and not is_library(module):
                raise pickle.PicklingError
            return NotImplemented

    calls = []
    for call in list(calls_made()):
        with contextlib.suppress(Exception):
            LibraryPickler(pickled := io.BytesIO()).dump(call)
            calls.append(pickled.getvalue())
    with open(path, "wb") as file:
        # The order of the calls decides addresses in every trial, so it must not depend on those of this one.
        pickle.dump(sorted(calls), file)


def fill(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for call in pickle.load(file):  # The agent's own first trial wrote it.
            with contextlib.suppress(Exception):
                function, positional, named = pickle.loads(call)
                function(*positional, **named)
    # The first of these runs a program, and the second starts OpenSSL. Most SDKs call both.
    if "platform" in sys.modules:
        sys.modules["platform"].platform()
    if "ssl" in sys.modules:
        sys.modules["ssl"].create_default_context()
