"""Bulwark's Python SDK. Outside a Bulwark run it changes nothing."""

from bulwark._errors import ToolConnectionError, ToolError
from bulwark._tool import tool

__all__ = ["ToolConnectionError", "ToolError", "tool"]
