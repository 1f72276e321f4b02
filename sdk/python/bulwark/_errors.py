"""The errors that a decorated tool can raise inside Bulwark."""


class ToolError(Exception):
    """The tool's endpoint answered with something other than a return value."""

    def __init__(self, message: str, status: int, body: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = body

    def __reduce__(self) -> tuple[object, ...]:
        # Worker pools pickle exceptions, and `args` holds only the message.
        return type(self), (str(self), self.status, self.body)


class ToolConnectionError(ConnectionError):
    """The connection to the tool's endpoint broke before the whole answer came."""
