"""What the peers' scripts share: the scripted model of `targets/bench`, and the timing."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
ORDER: Json = {"id": "o1", "total": 49, "email": "a@example.com"}
WARM_UP_TRIALS = 50


def next_call(results: list[Json]) -> tuple[str, Json] | None:
    """The model's next tool call, or None when it is done."""
    match results:
        case []:
            return "lookup", {"order_id": "o1"}
        case [order]:
            return "refund", {"order_id": "o1", "amount": order["total"]}
        case [order, _]:
            return "email", {"to": order["email"], "body": "Refunded o1"}
    return None


def measure(count_failures: Callable[[int], int]) -> None:
    """Times the number of trials given on the command line, and prints one line of JSON."""
    count_failures(WARM_UP_TRIALS)
    start = time.process_time()
    failed = count_failures(int(sys.argv[1]))
    print(json.dumps({"cpu_s": time.process_time() - start, "failed": failed}))
