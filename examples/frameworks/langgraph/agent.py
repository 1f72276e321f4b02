"""A billing agent on LangChain and LangGraph. It reads its task on stdin, and prints its answer.

Each task has a thread in a SQLite file, so a run that was cut short resumes from its last checkpoint.
"""

import os
import sys

import httpx
from langchain.agents import create_agent
from langchain.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver


def send_email(to: str, subject: str, text: str) -> str:
    """Send an email to a customer."""
    response = httpx.post(
        "https://api.resend.com/emails",
        headers={"Authorization": f"Bearer {os.environ['RESEND_API_KEY']}"},
        json={"from": "billing@shop.example", "to": to, "subject": subject, "text": text},
    )
    response.raise_for_status()
    return "Sent."


if __name__ == "__main__":
    task = sys.stdin.read().strip()
    thread: RunnableConfig = {"configurable": {"thread_id": task}}
    with SqliteSaver.from_conn_string("checkpoints.sqlite") as checkpointer:
        agent = create_agent(
            "openai:gpt-4.1", [send_email], system_prompt="You remind customers of invoices.", checkpointer=checkpointer
        )
        if agent.get_state(thread).values:
            state = agent.invoke(None, thread, durability="sync")
        else:
            state = agent.invoke({"messages": [HumanMessage(task)]}, thread, durability="sync")
    print(state["messages"][-1].text)
