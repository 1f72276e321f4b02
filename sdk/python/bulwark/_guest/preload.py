"""Imports libraries at build time, so that no trial pays for them."""

import importlib
import pkgutil
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress

from bulwark._guest import problems
from bulwark._guest.plan import NO_VERDICT, BuildError, Findings, Import, Plan, elsewhere

# What the standard library and the HTTP clients import on first use.
_LATE = (
    "_strptime",
    "difflib",
    "email.parser",
    "encodings.ascii",
    "encodings.idna",
    "encodings.latin_1",
    "encodings.unicode_escape",
    "encodings.utf_8_sig",
    "linecache",
    "netrc",
    "unicodedata",
)
_LATE_FOR_ZONES = ("importlib.resources.readers", "tzdata.zoneinfo")


def imports(plan: Plan, findings: Findings) -> dict[str, str]:
    """Imports what the project will. Returns why each module that it may need later is not there."""
    unavailable = {}
    for wanted in plan.imports:
        try:
            _import(wanted)
        except Exception as error:
            problem = f"{wanted.place}: {_explain(wanted, error)}"
            if wanted.need == "now":
                raise BuildError(problem, elsewhere(plan.kind)) from None
            if wanted.need == "later":
                findings.warnings.append(f"{problem}; {NO_VERDICT}")
            if wanted.need != "optional":
                missing = wanted.module if wanted.module.partition(".")[0] in sys.modules else None
                unavailable[missing or wanted.module.partition(".")[0]] = problem
    for name in (*_LATE, *(_LATE_FOR_ZONES if "zoneinfo" in sys.modules else ())):
        with suppress(ImportError):
            importlib.import_module(name)
    for name in [name for name in sys.modules if f"{name}._base_client" in sys.modules]:
        _resources(f"{name}.resources", {*plan.attributes, "chat", "completions"})
    return unavailable


def _import(wanted: Import) -> None:
    module = __import__(wanted.module, fromlist=wanted.names or ["__name__"])
    for name in wanted.names:
        if name != "*" and not hasattr(module, name):
            raise ImportError(f"cannot import name {name!r} from {wanted.module!r}", name=wanted.module)


def _explain(wanted: Import, error: Exception) -> str:
    missing = error.name if isinstance(error, ImportError) else None
    if missing and missing.partition(".")[0] == "pydantic" and "pydantic" in sys.modules:
        return f"{wanted.module} needs pydantic 2, which has no Wasm build ({problems.describe(error)})"
    if isinstance(error, ModuleNotFoundError) and missing in sys.stdlib_module_names:
        lacking = missing.lstrip("_")
        needs = f"{wanted.module} needs {lacking}, which" if lacking != wanted.module else lacking
        return f"{needs} is a part of Python that Wasm lacks"
    frames = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = [name for name in frames if name != __name__ and "importlib" not in name]
    return f"importing {wanted.module} in Wasm fails{f' in {inner[-1]}' if inner else ''}: {problems.describe(error)}"


def _resources(package: str, attributes: Collection[str]) -> None:
    """The SDKs that Stainless generates import `client.a.b` on first use, as `resources.a.b`. All of it is too much."""
    try:
        module = importlib.import_module(package)
    except Exception:  # A trial that uses it fails in the same way, and reports that.
        return
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name in attributes or child.name == package.rpartition(".")[2]:
            _resources(f"{package}.{child.name}", attributes)
