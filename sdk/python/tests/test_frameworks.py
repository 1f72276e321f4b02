"""The decorator under real frameworks. A test is skipped if its framework is not installed."""

import asyncio

import bulwark
import pytest
from mock_bulwark import MockBulwark


def test_pydantic(server: MockBulwark) -> None:
    pytest.importorskip("pydantic")
    from pydantic import BaseModel, Field

    class Room(BaseModel):
        room_id: int = Field(alias="roomId")
        tags: set[str]

    @bulwark.tool
    def similar(room: Room) -> list[Room] | None: ...

    room = Room(roomId=1, tags=set("dcba"))
    server.answer('[{"roomId": 1, "tags": ["a", "b", "c", "d"]}]')
    assert similar(room) == [room]
    assert server.requests[0].data == {"room": {"roomId": 1, "tags": ["a", "b", "c", "d"]}}
    server.answer('[{"tags": []}]')
    result: object = similar(room)
    assert result == [{"tags": []}]


def test_langchain(server: MockBulwark) -> None:
    pytest.importorskip("langchain_core")
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import tool

    @tool
    @bulwark.tool
    def greet(name: str, config: RunnableConfig) -> str:
        """Greets a guest."""
        return "real"

    server.answer('"replayed"')
    assert (greet.name, greet.description, list(greet.args)) == ("greet", "Greets a guest.", ["name"])
    assert greet.invoke({"name": "Ada"}) == "replayed"
    assert server.requests[0].data == {"name": "Ada"}


def test_agents_sdk(server: MockBulwark) -> None:
    pytest.importorskip("agents")
    from agents import RunContextWrapper, function_tool
    from agents.tool_context import ToolContext

    @function_tool
    @bulwark.tool
    async def greet(ctx: RunContextWrapper[None], name: str) -> str:
        """Greets a guest."""
        return "real"

    async def invoke() -> object:
        arguments = '{"name": "Ada"}'
        context = ToolContext(context=None, tool_name="greet", tool_call_id="call_1", tool_arguments=arguments)
        return await greet.on_invoke_tool(context, arguments)

    server.answer('"replayed"')
    assert (greet.description, list(greet.params_json_schema["properties"])) == ("Greets a guest.", ["name"])
    assert asyncio.run(invoke()) == "replayed"
    assert server.requests[0].data == {"name": "Ada"}
