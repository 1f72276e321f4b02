"""Leads the HTTP clients to wasi:http. Each is cut low, so that its own retries, redirects and errors stay."""

import importlib
import importlib.util
from types import ModuleType

from bulwark._guest.adapters import anyio, http_client, httpx


def install() -> None:
    http_client.adapt_stdlib()
    adapters = {
        "anyio": anyio.adapt,
        "httpx": httpx.adapt,
        "httpx2": httpx.adapt,
        "urllib3": http_client.adapt_urllib3,
        "requests": http_client.adapt_requests,
    }
    for name, adapt in adapters.items():
        if module := _installed(name):
            adapt(module)


def _installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception:  # If the project needs it, its own import fails too, and is reported with its line.
        return None
