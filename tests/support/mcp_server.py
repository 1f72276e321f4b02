"""An MCP server on the official SDK, and an agent that uses it."""

import json
import socket
import threading
from contextlib import contextmanager
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from pydantic import BaseModel

from support.http_services import agent
from support.shield import PATIENCE_S, PROXIED_HOST


class Consent(BaseModel):
    agreed: bool


def ask_for_consent(order: str) -> Elicit[Consent]:
    return Elicit(f"May I refund {order}?", Consent)


@contextmanager
def tool_server():
    """A real MCP server. Gives its base URL, and a list of the tools that have run to their end."""
    tools, done, busy = MCPServer("shop", log_level="CRITICAL"), [], [True]

    @tools.tool()
    def refund(order: str, consent: Annotated[Consent, Resolve(ask_for_consent)]) -> str:
        done.append("refund")
        return f"Refunded {order}."

    @tools.tool()
    def send_mail(to: str) -> str:
        """Fails the first time."""
        if busy and busy.pop():
            raise ToolError("The mail server is busy.")
        done.append("send_mail")
        return f"Mailed {to}."

    @tools.tool()
    def get_ticket_number() -> str:
        done.append("get_ticket_number")
        return f"Number {done.count('get_ticket_number')}."

    @tools.tool(annotations=ToolAnnotations(read_only_hint=True))
    def stock() -> str:
        return "Plenty."

    @tools.tool(annotations=ToolAnnotations(read_only_hint=False))
    def list_for_sale() -> str:
        done.append("list_for_sale")
        return "Listed."

    config = uvicorn.Config(tools.streamable_http_app(host=PROXIED_HOST), log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server((PROXIED_HOST, 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://{PROXIED_HOST}:{listener.getsockname()[1]}", done
        finally:
            server.should_exit = True
            thread.join(PATIENCE_S)


def tool_user(project, url, mode, *calls):
    """The command of an agent that makes `calls`, each a tool's name and its arguments."""
    return agent(project, "tools", f"{url}/mcp", mode, json.dumps(calls))
