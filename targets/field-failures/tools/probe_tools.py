"""For check.py: prints what the `mcp` SDK makes of each tool's first call, its second, and one in a new session."""

import asyncio
import json

from lookup import connect
from mcp import ClientSession, MCPError
from mcp.types import TextContent


async def call(session: ClientSession, tool: str) -> str:
    notices: list[float] = []

    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        notices.append(progress)

    try:
        result = await session.call_tool(tool, read_timeout_seconds=8, progress_callback=on_progress)
    except MCPError as error:
        return f"{type(error).__name__} {error.code}{' after progress' if notices else ''}: {error.message}"
    text = "".join(block.text for block in result.content if isinstance(block, TextContent))
    return ("isError: " if result.is_error else "") + (text if len(text) < 1000 else f"{len(text)} characters")


async def calls(tool: str) -> str:
    async with connect() as session:
        seen = [await call(session, tool), await call(session, tool)]
    async with connect() as session:
        return " | ".join([*seen, await call(session, tool)])


async def main() -> None:
    streamed, whole = await asyncio.gather(calls("stock"), calls("stock_json"))
    print(json.dumps({"mcp stream": streamed, "mcp whole": whole}))


if __name__ == "__main__":
    asyncio.run(main())
