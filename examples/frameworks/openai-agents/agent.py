"""A billing agent on the OpenAI Agents SDK. It reads its task on stdin, and prints its answer."""

import os
import sys

import httpx
from agents import Agent, Runner, function_tool


@function_tool
def send_email(to: str, subject: str, text: str) -> str:
    """Send an email to a customer."""
    response = httpx.post(
        "https://api.resend.com/emails",
        headers={"Authorization": f"Bearer {os.environ['RESEND_API_KEY']}"},
        json={"from": "billing@shop.example", "to": to, "subject": subject, "text": text},
    )
    response.raise_for_status()
    return "Sent."


agent = Agent(name="Billing", model="gpt-4.1", instructions="You remind customers of invoices.", tools=[send_email])

if __name__ == "__main__":
    print(Runner.run_sync(agent, sys.stdin.read().strip()).final_output)
