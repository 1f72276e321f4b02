"""Gives a program that loops on `input()` or on the lines of stdin its next turn. `src/chat.rs` is the other end."""

import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class EndOfConversation(EOFError, SystemExit):
    """A loop may catch this as the end of its input. If it does not, the program exits as if it had finished."""


class Stdin(io.TextIOWrapper):
    port = 0
    has_begun = False
    is_over = False
    has_ended = False
    turn = io.StringIO()

    def ask(self, what: bytes) -> str:
        import _socket  # Most programs never ask.

        bulwark = _socket.socket()
        try:
            bulwark.connect(("127.0.0.1", self.port))
            bulwark.sendall(what)
            return b"".join(iter(lambda: bulwark.recv(1 << 16), b"")).decode()
        finally:
            bulwark.close()

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        if not self.has_begun:
            self.has_begun = True
            self.ask(b"B")
        line = super().readline(size) or self.turn.readline(size)
        if line or size == 0:
            return line
        if self.is_over:
            # It did not take the end of its input for one, and would loop for ever.
            raise SystemExit
        if self.has_ended:
            return ""
        sys.stdout.flush()
        reply = self.ask(b"W")
        if reply.startswith("+"):
            self.turn = io.StringIO(reply[1:] + "\n")
        else:
            self.is_over, self.has_ended = reply == ".", True
        return self.turn.readline(size)


def install() -> None:
    """Takes over stdin, if it is the one that Bulwark gave the agent, and not a pipe from the agent to a child."""
    port, _, inode = os.environ.get("BULWARK_CHAT", "").partition(":")
    if not inode or sys.stdin is None or os.fstat(0).st_ino != int(inode):
        return
    buffer: Any = sys.stdin.buffer
    stdin = sys.stdin = Stdin(buffer, sys.stdin.encoding, sys.stdin.errors, newline="\n")
    stdin.port = int(port)
    stdin.mode = "r"  # type: ignore[misc]
    plain_input = builtins.input

    def read_line(prompt: object = "", /) -> str:
        if sys.stdin is not stdin:
            return plain_input(prompt)
        # The prompt is not printed, since it is no part of an answer.
        line = stdin.readline()
        if not line:
            raise EndOfConversation if stdin.is_over else EOFError("EOF when reading a line")
        return line.rstrip("\n")

    builtins.input = read_line
