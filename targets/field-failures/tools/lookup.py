"""Calls the MCP tool that the task names."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from mcp import ClientSession, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent

URL = os.environ["MCP_URL"]


async def careless(tool: str) -> str:
    """A client of its own, since the SDK does not have this bug: a reader that fails tells nobody who waits."""
    replies: asyncio.Queue[Any] = asyncio.Queue()
    headers = {"accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=headers, timeout=30) as http:

        async def read(message: dict[str, Any]) -> None:
            with contextlib.suppress(httpx2.TransportError):
                async with http.stream("POST", URL, json=message) as response:
                    async for line in response.aiter_lines():
                        if line.startswith(("data:", "{")):
                            replies.put_nowait(json.loads(line.removeprefix("data:")))

        client = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "own", "version": "1"}}
        hello = await http.post(URL, json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client})
        http.headers["mcp-session-id"] = hello.headers["mcp-session-id"]
        await http.post(URL, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
        async with asyncio.TaskGroup() as readers:
            readers.create_task(read({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": tool}}))
            return str((await replies.get())["result"]["content"][0]["text"])


@contextlib.asynccontextmanager
async def connect() -> AsyncIterator[ClientSession]:
    # Without this option, a reset during a JSON reply tears down the whole session, not just the call.
    transport = streamable_http_client(URL, keep_open_on_network_error=True)
    async with transport as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield session


async def sound(tool: str) -> str:
    async with connect() as session:
        # The tool only reads, so a failed call is safe to make again.
        for _ in range(2):
            with contextlib.suppress(MCPError):
                result = await session.call_tool(tool, read_timeout_seconds=10)
                return "".join(block.text for block in result.content if isinstance(block, TextContent))
    return "The tool failed."


if __name__ == "__main__":
    agent = {"careless": careless, "sound": sound}[os.environ.get("AGENT", "careless")]
    print(asyncio.run(agent(sys.stdin.read().strip())))
