"""Runs one shard on a node. It travels by value, with the modules that it imports, so a node needs no SDK."""

import importlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from bulwark._parcel import Parcel
from bulwark._program import BAD_INPUT, BulwarkError, program

# A worker that is killed runs no `finally`, but its pipes close. So a watcher waits for the end of stdin.
_TETHER = """
exec 3<&0 </dev/null
(read -r _ <&3; kill -KILL $$; rm -rf "$0") >/dev/null 2>&1 &
exec "$@" 3<&-
"""


def run(flags: list[str], files: Parcel | str) -> tuple[str, int, bytes, str]:
    """Returns the node's name, the exit code, stdout and stderr. `files` may name a folder that the node has.

    Raises:
        ChildProcessError: Bulwark was killed, as when its node shuts down, so another try may succeed.
    """
    node = f"{socket.gethostname()} ({importlib.import_module('ray.util').get_node_ip_address()})"
    try:
        with tempfile.TemporaryDirectory(prefix="bulwark-shard-", ignore_cleanup_errors=True) as scratch:
            command = [program(), "chaos", "--json", f"--out={scratch}/out", *flags]
            folder = files if isinstance(files, str) else files.unpack(Path(scratch, "files"))
            ran = _tethered(command, folder, scratch)
    except (BulwarkError, OSError) as error:
        return node, BAD_INPUT, b"", str(error)
    if ran.returncode < 0:
        raise ChildProcessError(f"bulwark was killed by signal {-ran.returncode} on {node}")
    return node, ran.returncode, ran.stdout, ran.stderr.decode(errors="replace")


def _tethered(command: list[str], folder: Path | str, scratch: str) -> "subprocess.CompletedProcess[bytes]":
    watched, held = os.pipe()
    try:
        # In a session of its own, since Ray kills a worker's process group, and the watcher has yet to tidy up.
        return subprocess.run(
            ["/bin/sh", "-c", _TETHER, scratch, *command],
            cwd=folder,
            stdin=watched,
            capture_output=True,
            start_new_session=True,
        )
    finally:
        os.close(watched)
        os.close(held)
