"""The benchmark's scenario on balagan-agent, which wraps plain functions. The ledger and the fault are ours."""

from typing import Any

from balaganagent.injectors.base import BaseInjector, FaultType, InjectorConfig
from balaganagent.wrapper import ToolProxy
from scenario import ORDER, Json, measure, next_call


class LoseReply(BaseInjector):  # type: ignore[misc]
    """Lets the first call land, and then times out."""

    fault_type = FaultType.TOOL_FAILURE

    def __init__(self, write: Any, seed: int) -> None:
        super().__init__(InjectorConfig(probability=1.0, seed=seed, max_injections=1))
        self.write = write

    def inject(self, target: str, context: Json) -> None:
        self.write(**context["kwargs"])
        self.record_injection(target, {})
        raise TimeoutError


def fails(seed: int) -> bool:
    refunds: list[Json] = []
    emails: list[Json] = []

    def lookup(order_id: str) -> Json:
        return {**ORDER, "id": order_id}

    def refund(**fields: Any) -> Json:
        refunds.append(fields)
        return {"refund_id": len(refunds)}

    def email(**fields: Any) -> Json:
        emails.append(fields)
        return {"sent": True}

    tools = {tool.__name__: ToolProxy(tool, max_retries=0) for tool in (lookup, refund, email)}
    tools["refund"].add_injector(LoseReply(refund, seed))
    results: list[Json] = []
    while call := next_call(results):
        try:
            result = tools[call[0]](**call[1])
        except TimeoutError:
            result = tools[call[0]](**call[1])
        results.append(result)
    return bool(sum(entry["amount"] for entry in refunds) > ORDER["total"])


if __name__ == "__main__":
    measure(lambda trials: sum(map(fails, range(trials))))
