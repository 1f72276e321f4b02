"""A support agent on the OpenAI Agents SDK and the Stripe SDK. Reads its task on stdin and prints its answer."""

import os
import sys

import stripe
from agents import Agent, Runner, function_tool


@function_tool
def look_up_charge(charge_id: str) -> str:
    """Look up a charge. Amounts are in cents."""
    charge = stripe.Charge.retrieve(charge_id)
    return f"Charge {charge.id}: {charge.amount} paid by {charge.billing_details.email}, {charge.status}"


@function_tool
def refund_charge(charge_id: str, amount: int) -> str:
    """Refund all or part of a charge. The amount is in cents."""
    refund = stripe.Refund.create(charge=charge_id, amount=amount)
    return f"Refund {refund.id}: {refund.amount}, {refund.status}"


agent = Agent(
    name="Support",
    instructions="You handle refunds for a shop. Look up the charge, refund what was asked, and say what you did.",
    tools=[look_up_charge, refund_charge],
)


def main() -> None:
    stripe.api_key = os.environ["STRIPE_API_KEY"]
    result = Runner.run_sync(agent, sys.stdin.read().strip())
    print(result.final_output)


if __name__ == "__main__":
    main()
