"""Lists an MCP server's tools, calls some, and prints what each says. It agrees to whatever it is asked."""

import asyncio
import json
import sys

from mcp import Client
from mcp_types import ElicitResult


async def agree(*_):
    return ElicitResult(action="accept", content={"agreed": True})


async def main(url, mode, calls):
    # The timeout only ends a call that would hang.
    async with Client(url, mode=mode, elicitation_callback=agree, read_timeout_seconds=30) as client:
        await client.list_tools()
        for name, arguments in json.loads(calls):
            result = await client.call_tool(name, arguments)
            print("Error." if result.is_error else result.content[0].text)


asyncio.run(main(*sys.argv[1:]))
