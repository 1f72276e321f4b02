"""The benchmark's scenario on agentproof-sim, which supplies the world, the ledger, the trace and the fault."""

import asyncio
from typing import Any

from agentproof import AgentTest, invariant
from agentproof.core.effects import EffectDraft
from agentproof.mutations import TimeoutAfterCommit
from agentproof.tools.definition import ToolOutcome
from scenario import ORDER, Json, measure, next_call

# The peer adds one clean trial to each batch, which is timed but not counted.
BATCH_TRIALS = 200


async def retry_blindly(_task: str, tools: Any) -> str:
    results: list[Json] = []
    while call := next_call(results):
        try:
            result = await tools.call(call[0], **call[1])
        except TimeoutError:
            result = await tools.call(call[0], **call[1])
        results.append(result)
    return "done"


def wrote(kind: str, resource: str, data: Json, reply: Json) -> Any:
    return ToolOutcome(value=reply, effects=[EffectDraft(type=kind, operation="create", resource=resource, data=data)])


async def lookup(world: Any, order_id: str) -> Json:
    return {**world.state[order_id]}


async def refund(world: Any, order_id: str, amount: float) -> Any:
    return wrote("refund", order_id, {"order_id": order_id, "amount": amount}, {"refund_id": world.next_id("rf")})


async def email(world: Any, to: str, body: str) -> Any:
    return wrote("email", to, {"body": body}, {"sent": True})


async def open_shop(world: Any) -> None:
    world.state["o1"] = {**ORDER}
    world.input("Please refund o1")
    for handler, effect, fields in (
        (lookup, "read", {"order_id": "string"}),
        (refund, "financial", {"order_id": "string", "amount": "number"}),
        (email, "external", {"to": "string", "body": "string"}),
    ):
        properties = {field: {"type": kind} for field, kind in fields.items()}
        schema = {"type": "object", "properties": properties, "required": [*fields]}
        name = handler.__name__
        world.tools.register(name=name, description=name, input_schema=schema, handler=handler, effect=effect)


def check_total(world: Any) -> None:
    assert world.effects.sum(type="refund", where={"order_id": "o1"}, field="amount") <= ORDER["total"]


SUITE = AgentTest(agent=retry_blindly)
SUITE.scenario(open_shop)
RULE = invariant(check_total)  # The peer finds its rules among a module's variables.


async def count_failures(trials: int) -> int:
    statuses: list[str] = []
    for done in range(0, trials, BATCH_TRIALS):
        faults = [TimeoutAfterCommit(target="refund")] * min(BATCH_TRIALS, trials - done)
        report = await SUITE.run(mutations=faults, seed=done, store_artifacts=False)
        statuses += (result.status for result in report.results)
    return statuses.count("INVARIANT_FAILURE")


if __name__ == "__main__":
    measure(lambda trials: asyncio.run(count_failures(trials)))
