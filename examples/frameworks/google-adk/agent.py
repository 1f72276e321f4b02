"""A billing agent on Google's Agent Development Kit. It reads its task on stdin, and prints its answer."""

import asyncio
import os
import sys

import httpx
from google.adk import Agent
from google.adk.runners import InMemoryRunner
from google.genai.types import UserContent


def send_email(to: str, subject: str, text: str) -> str:
    """Send an email to a customer."""
    response = httpx.post(
        "https://api.resend.com/emails",
        headers={"Authorization": f"Bearer {os.environ['RESEND_API_KEY']}"},
        json={"from": "billing@shop.example", "to": to, "subject": subject, "text": text},
    )
    response.raise_for_status()
    return "Sent."


root_agent = Agent(
    name="billing", model="gemini-2.5-flash", instruction="You remind customers of invoices.", tools=[send_email]
)


async def main(task: str) -> None:
    runner = InMemoryRunner(root_agent)
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="clerk")
    async for event in runner.run_async(user_id="clerk", session_id=session.id, new_message=UserContent(task)):
        if event.is_final_response() and event.content and event.content.parts:
            print(event.content.parts[0].text)


if __name__ == "__main__":
    asyncio.run(main(sys.stdin.read().strip()))
