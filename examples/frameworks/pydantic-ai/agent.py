"""A billing agent on Pydantic AI. It reads its task on stdin, and prints its answer."""

import os
import sys

import httpx
from pydantic_ai import Agent, ModelRetry

agent = Agent("openai:gpt-4.1", instructions="You remind customers of invoices.")


@agent.tool_plain
def send_email(to: str, subject: str, text: str) -> str:
    """Send an email to a customer."""
    response = httpx.post(
        "https://api.resend.com/emails",
        headers={"Authorization": f"Bearer {os.environ['RESEND_API_KEY']}"},
        json={"from": "billing@shop.example", "to": to, "subject": subject, "text": text},
    )
    if response.is_error:
        raise ModelRetry(f"The mail service answered {response.status_code}.")
    return "Sent."


if __name__ == "__main__":
    print(agent.run_sync(sys.stdin.read().strip()).output)
