"""Sockets, threads and processes, which a component lacks: using one is a problem of the build, not a crash."""

import errno
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from bulwark._guest import problems

_NO_SOCKETS = "it opens a socket; a component has HTTP only, through httpx, requests, urllib3 or urllib"
_DAY_S = 86_400


def install() -> None:
    no_sockets = refusal(_NO_SOCKETS)
    for name in "getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "socketpair":
        setattr(socket, name, no_sockets)
    socket.socket.__init__ = no_sockets  # type: ignore[method-assign]

    no_processes = refusal("it starts a process, which a component cannot")
    subprocess.Popen.__init__ = no_processes  # type: ignore[method-assign]
    os.system = no_processes

    threading.Thread.start = refusal("it starts a thread, which a component cannot", RuntimeError)  # type: ignore[method-assign]
    threading.Condition.wait = _wait_alone  # type: ignore[method-assign,assignment]


def refusal(problem: str, kind: type[Exception] = OSError) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        problems.lacks(problem)
        raise OSError(errno.ENOTSUP, problem) if kind is OSError else kind(problem)

    return refuse


def wait_forever() -> NoReturn:
    """Until the trial's deadline."""
    while True:
        time.sleep(_DAY_S)


def _wait_alone(_: threading.Condition, timeout: float | None = None) -> bool:
    """With no other thread, nothing can notify. Python's own wait would spin, and virtual time would stand still."""
    if timeout is None:
        wait_forever()
    time.sleep(max(timeout, 0))
    return False
