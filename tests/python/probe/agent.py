"""Many probes in one component, since a build is slow. The task names one, and the answer is JSON."""

import json
from collections.abc import Callable

import bulwark
import clients
import lacking
import models
import runtime

PROBES: dict[str, Callable[[], object]] = {
    "clients": clients.probe,
    "models": models.probe,
    "runtime": runtime.probe,
    "turn": runtime.turn,
    **lacking.PROBES,
}


@bulwark.agent
def answer(task: str) -> str:
    print("This is no part of the answer.")
    return json.dumps(PROBES[task]())


if __name__ == "__main__":
    answer.main()
