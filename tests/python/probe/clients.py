"""Each HTTP client, in each kind of trouble."""

import functools
import hashlib
import os
import urllib.request
from typing import Any

import httpx
import httpx2
import requests
from requests.adapters import HTTPAdapter
from timing import timed
from urllib3 import Retry

URL = os.environ["WEB_URL"]
TIMEOUT_S = 2
LARGE = b"0123456789" * 30_000
CASES = {
    "plain": ("GET", f"{URL}/plain?q=caf%C3%A9", None),
    "hard-coded": ("GET", "https://fixed.example.com/plain", None),
    "large": ("POST", f"{URL}/echo", LARGE),
    "empty": ("DELETE", f"{URL}/empty", None),
    **{name: ("GET", f"{URL}/{name}", None) for name in ("moved", "hangs", "stalls", "drops", "cut", "drips")},
}


def by_httpx(module: Any, method: str, url: str, body: bytes | None) -> bytes:
    return bytes(module.request(method, url, content=body, timeout=TIMEOUT_S, follow_redirects=True).content)


async def by_async_httpx(module: Any, method: str, url: str, body: bytes | None) -> str:
    async with module.AsyncClient(timeout=TIMEOUT_S, follow_redirects=True) as client:
        return brief((await client.request(method, url, content=body)).content)


def by_requests(method: str, url: str, body: bytes | None) -> bytes:
    return requests.request(method, url, data=body, timeout=TIMEOUT_S).content


def by_urllib(method: str, url: str, body: bytes | None) -> bytes:
    with urllib.request.urlopen(urllib.request.Request(url, body, method=method), timeout=TIMEOUT_S) as response:
        return bytes(response.read())


def brief(body: bytes) -> str:
    return body.decode() if len(body) < 100 else hashlib.sha256(body).hexdigest()


def briefly(client: Any, *arguments: object) -> str:
    return brief(client(*arguments))


def retried() -> int:
    session = requests.Session()
    session.mount(URL, HTTPAdapter(max_retries=Retry(total=2, status_forcelist=[429])))
    return session.get(f"{URL}/busy").status_code


def first_chunk() -> str:
    with requests.get(f"{URL}/drips", stream=True) as response:
        return brief(next(response.iter_content(None)))


def chunked_upload() -> str:
    return requests.post(f"{URL}/echo", data=iter([b"a0\r\n\r\n", b"b"])).text


def probe() -> dict[str, Any]:
    clients: dict[str, Any] = {
        "httpx": functools.partial(briefly, by_httpx, httpx),
        "httpx2": functools.partial(briefly, by_httpx, httpx2),
        "async httpx": functools.partial(by_async_httpx, httpx),
        "async httpx2": functools.partial(by_async_httpx, httpx2),
        "requests": functools.partial(briefly, by_requests),
        "urllib": functools.partial(briefly, by_urllib),
    }
    found = {name: {case: timed(client, *CASES[case]) for case in CASES} for name, client in clients.items()}
    return found | {work.__name__: timed(work) for work in (retried, first_chunk, chunked_upload)}
