"""A hotel concierge: a LangGraph agent behind FastAPI, with HTTP, MCP and function tools.

It keeps its frameworks' default error handling on purpose.

    python3 -m uvicorn app:app --port 8000
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import bulwark
import httpx
from fastapi import FastAPI
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from langchain_core.tools import BaseTool, StructuredTool, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from mcp import ClientSession, StdioServerParameters, Tool, stdio_client
from mcp.types import TextContent
from pydantic import BaseModel

PROMPT = (
    "You are a hotel concierge. To move a stay, look up the booking, list the free rooms, "
    "reserve one and notify the guest. Then say what you did."
)
ROOMS = StdioServerParameters(
    command="bulwark",
    args=["mcp", "--name", "rooms", "--", "python3", "rooms_server.py"],
    cwd=Path(__file__).parent,
)

log = logging.getLogger("concierge")


@tool
async def get_booking(booking_id: str) -> Any:
    """Look up a booking by its id, such as bk_1042."""
    async with httpx.AsyncClient() as client:
        response = await client.get(f"https://bookings.example.com/v1/bookings/{booking_id}")
    response.raise_for_status()
    return response.json()


@tool
@bulwark.tool(effect="write")
def notify_guest(email: str, message: str) -> dict[str, str]:
    """Send the guest an email."""
    log.info("mail to %s: %s", email, message)
    return {"status": "sent", "to": email}


def mcp_tool(session: ClientSession, spec: Tool) -> BaseTool:
    async def call(**arguments: Any) -> str:
        result = await session.call_tool(spec.name, arguments)
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        return f"Error: {text}" if result.is_error else text

    return StructuredTool(
        name=spec.name, description=spec.description or "", args_schema=spec.input_schema, coroutine=call
    )


def build_graph(tools: list[BaseTool]) -> StateGraph[MessagesState]:
    model = ChatOpenAI(model="gpt-4o-mini", temperature=0).bind_tools(tools)

    async def agent(state: MessagesState) -> dict[str, list[BaseMessage]]:
        return {"messages": [await model.ainvoke([SystemMessage(PROMPT), *state["messages"]])]}

    graph = StateGraph(MessagesState)
    graph.add_node("agent", agent)
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", tools_condition)
    graph.add_edge("tools", "agent")
    return graph


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with stdio_client(ROOMS) as (read, write), ClientSession(read, write) as session:
        await session.initialize()
        room_tools = [mcp_tool(session, spec) for spec in (await session.list_tools()).tools]
        app.state.graph = build_graph([get_booking, *room_tools, notify_guest])
        await reset()
        yield


app = FastAPI(lifespan=lifespan)


class Chat(BaseModel):
    thread_id: str
    message: str


@app.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@app.post("/chat")
async def chat(turn: Chat) -> dict[str, str]:
    config = {"configurable": {"thread_id": turn.thread_id}}
    state = await app.state.agent.ainvoke({"messages": [HumanMessage(turn.message)]}, config)
    return {"reply": state["messages"][-1].text}


@app.post("/reset")
async def reset() -> dict[str, str]:
    """Forgets all threads."""
    app.state.agent = app.state.graph.compile(checkpointer=InMemorySaver())
    return {"status": "ok"}
