"""A target's files and its packs, for nodes that share no disk with the driver."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from bulwark._program import BulwarkError

MAX_BYTES = 512 << 20
MAX_ENTRIES = 20_000
_MANIFEST = "bulwark.toml"
_PACK_SUFFIXES = (".toml", ".wasm")
_GENERATED = {"__pycache__", "node_modules"}
# What marks a virtual environment, and a cache such as cargo's `target`.
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")


@dataclass
class Parcel:
    """Paths are the driver's real ones. A node lays them out below a folder, so relative paths lead to the same."""

    cwd: str = field(default_factory=os.getcwd)
    folders: set[str] = field(default_factory=set)
    # The mode, and the content.
    files: dict[str, tuple[int, bytes]] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    size_bytes: int = 0

    def add_target(self, text: str) -> str:
        """Returns what to call it, on a node and on the driver alike."""
        path = Path(text)
        folder = path.parent if path.name == _MANIFEST and path.is_file() else path
        if not (folder / _MANIFEST).exists():
            return text  # It is built in.
        self._walk(folder.resolve())
        return _spelled(folder.resolve(), text)

    def add_pack(self, text: str) -> str:
        """Returns what to call it."""
        path = Path(text)
        if path.is_dir():
            path = path.resolve()
            self.folders.add(str(path))
            for file in path.iterdir():
                if file.suffix in _PACK_SUFFIXES and not file.name.startswith(".") and not file.is_symlink():
                    self._add_file(file)
        elif path.exists():
            # A pack is known by its file's name, even if that is a link's.
            path = path.parent.resolve() / path.name
            self._add_file(path)
        else:
            return text  # It is built in.
        return _spelled(path, text)

    def unpack(self, root: Path) -> Path:
        """Returns the folder to work in."""

        def below(path: str) -> Path:
            return root / path.lstrip("/")

        for folder in {self.cwd, *self.folders, *map(os.path.dirname, self.files)}:
            below(folder).mkdir(parents=True, exist_ok=True)
        for path, (mode, content) in self.files.items():
            below(path).write_bytes(content)
            below(path).chmod(mode)
        for path, destination in self.links.items():
            if path not in self.files:
                below(path).symlink_to(destination)
        return below(self.cwd)

    def _walk(self, top: Path) -> None:
        pending = [top]
        while pending:
            path = pending.pop()
            if path != top and _stays(path, top):
                self.left_out.add(os.path.relpath(path))
            elif path.is_symlink():
                self.links[str(path)] = os.path.relpath(os.path.realpath(path), path.parent)
            elif path.is_dir():
                self.folders.add(str(path))
                pending += path.iterdir()
            else:
                self._add_file(path)

    def _add_file(self, path: Path) -> None:
        if path.is_file() and str(path) not in self.files:
            status = path.stat()
            self.size_bytes += status.st_size
            self._check_limits(path)
            self.files[str(path)] = status.st_mode & 0o777, path.read_bytes()

    def _check_limits(self, path: Path) -> None:
        if self.size_bytes > MAX_BYTES or len(self.files) + len(self.folders) + len(self.links) >= MAX_ENTRIES:
            raise BulwarkError(
                f"{os.path.relpath(path)} takes the files for the nodes past {MAX_BYTES >> 20} MiB"
                f" or {MAX_ENTRIES:,} entries\n"
                "hint: move out what trials do not read, or put the target on every node and use `--in-place`"
            )


def _spelled(path: Path, text: str) -> str:
    """Relative, since a node has no absolute path of the driver's."""
    name = os.path.relpath(path)
    if name == text.rstrip("/"):
        return text
    # A bare name might be taken for a built-in one.
    return name if name in (os.curdir, os.pardir) or os.sep in name else f"./{name}"


def _stays(path: Path, top: Path) -> bool:
    # Hidden files are where keys and history are kept.
    if path.name.startswith(".") or path.name in _GENERATED:
        return True
    if path.is_symlink():
        return not Path(os.path.realpath(path)).is_relative_to(top)
    return any(os.path.exists(path / mark) for mark in _MARKS)
