"""Keeps a built copy of `targets/ts-support` between invocations, since building and compiling it takes minutes."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from process import run
from session import GENERATED, REPOSITORY, TARGETS, Session, edited, tell

SOURCE = TARGETS / "ts-support"
SDK = REPOSITORY / "sdk" / "typescript"
# What the program embeds and builds with. `bulwark build` does not count a change to these as stale.
TOOLCHAIN = [SDK / "src", SDK / "package.json", SDK / "package-lock.json", SDK / "tsconfig.json", REPOSITORY / "wit"]
EDITS = [
    # The program's own SDK, since packing the checkout's would write there.
    ("package.json", "../../sdk/typescript", ".bulwark-sdk/typescript"),
    # A native agent would sleep through the backend's delays.
    ("backend.ts", "return { sse:", "return { eventGapMs: 0, sse:"),
    ("bulwark.toml", "\neffect = ", "\nlatency_ms = 0\neffect = "),
]
CHUNK_BYTES = 1 << 20


def files(roots: Iterable[Path]) -> list[Path]:
    return sorted(path for root in roots for path in (root, *root.rglob("*")) if path.is_file())


def embeds(program: Path, texts: list[bytes]) -> bool:
    """Reads in pieces, since a child's peak memory starts from this process's."""
    overlap, window = max(map(len, texts)), b""
    with program.open("rb") as file:
        while texts and (chunk := file.read(CHUNK_BYTES)):
            window = window[-overlap:] + chunk
            texts = [text for text in texts if text not in window]
    return not texts


def key(program: Path) -> str:
    """Outlives a rebuild of the program, as long as the toolchain inside it is the checkout's."""
    names = os.listdir(SOURCE)
    inputs = files(SOURCE / name for name in set(names) - GENERATED(SOURCE, names))
    toolchain = files(TOOLCHAIN)
    inputs += toolchain if embeds(program, [path.read_bytes() for path in toolchain]) else [program]
    whole = hashlib.sha256(repr(EDITS).encode())
    for path in inputs:
        with path.open("rb") as file:
            whole.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]


def built(session: Session) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bulwark-build", "bench")
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"ts-support-{key(session.program)}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            tell(f"  building {folder}")
            build(session.program, folder)
            (folder / "complete").touch()
    return folder


def build(program: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(SOURCE, folder, ignore=GENERATED)
    for name, old, new in EDITS:
        (folder / name).write_text(edited((folder / name).read_text(), old, new))
    run([program, "init", "--kind", "sdk", "--lang", "typescript"], folder)
    run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], folder)
    run(["npx", "--no", "--", "tsc", "-p", ".bulwark-sdk/typescript"], folder)
    run([program, "build"], folder)
