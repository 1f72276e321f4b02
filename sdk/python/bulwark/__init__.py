"""Bulwark's Python SDK. Outside a Bulwark run it changes nothing.

Agents and their tools are here. Backends are in `bulwark.backend`, and faults and fixes in `bulwark.layer`.
"""

from bulwark._agent import Agent, agent
from bulwark._errors import ToolConnectionError, ToolError
from bulwark._tool import tool

__all__ = ["Agent", "ToolConnectionError", "ToolError", "agent", "tool"]
