"""The code's own files, kept in memory since a trial has no disk, and what `open` and `stat` make of that."""

import builtins
import functools
import io
import os
import posixpath
import stat
import tokenize
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from bulwark._guest import problems

_UNUSABLE = {"__pycache__", "_pyrepl", "curses", "ensurepip", "idlelib", "pydoc_data", "tkinter", "turtledemo", "venv"}
_NO_WRITING = "it writes to {}, and a component cannot write files"
_LEFT_OUT = 'it reads {}, which is not in the component; an agent can read data/, with `files = "data"` under [agent]'


class Files:
    """The project's modules under `/`, and each library under the path that it had during the build."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.library_roots: list[str] = []
        self.folders = {"/", *(folder for path in sources for folder in folders_of(path))}
        self._sources = sources
        self._packed: dict[str, tuple[zipfile.ZipFile, zipfile.ZipInfo]] = {}

    def add_library(self, root: str, archive: bytes) -> None:
        self.library_roots.append(root)
        opened = zipfile.ZipFile(io.BytesIO(archive))
        for member in opened.infolist():
            self._packed[f"{root}/{member.filename}"] = opened, member
            self.folders.update(f"{root}/{folder}" for folder in folders_of(member.filename))

    def __contains__(self, path: str) -> bool:
        return path in self._sources or path in self._packed

    def size(self, path: str) -> int:
        return len(self._sources[path]) if path in self._sources else self._packed[path][1].file_size

    def read(self, path: str) -> bytes:
        if path in self._sources:
            return self._sources[path]
        archive, member = self._packed[path]
        return archive.read(member)


def folders_of(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/" and index]


def pack_stdlib(root: str) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(set(subfolders) - _UNUSABLE)
            for path in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
                archive.writestr(str(path.relative_to(root)), path.read_bytes())
    return packed.getvalue()


def install(files: Files, absent: Collection[str]) -> None:
    """`absent` lists the project's files that are not in the component. Missing one of those is the build's fault."""
    folders = files.folders | {folder for path in absent for folder in folders_of(path)}
    builtins.open = io.open = tokenize._builtin_open = _opener(files, absent)  # type: ignore[attr-defined]
    os.stat = _stat(files, folders, absent)
    os.listdir = _guarded(os.listdir, _LEFT_OUT, lambda path=".": _absolute(path) in folders)
    os.scandir = _guarded(os.scandir, _LEFT_OUT, lambda path=".": _absolute(path) in folders)
    os.mkdir = _guarded(os.mkdir, _NO_WRITING, lambda path, *_: not os.path.isdir(path))
    os.open = _guarded(os.open, _NO_WRITING, lambda _, flags=0, *rest: bool(flags & (os.O_WRONLY | os.O_CREAT)))


def _opener(files: Files, absent: Collection[str]) -> Callable[..., Any]:
    real = io.open

    @functools.wraps(real)
    def open_(file: Any, mode: str = "r", buffering: int = -1, encoding: Any = None, *args: Any, **kwargs: Any) -> Any:
        path = _absolute(file)
        writes = any(letter in mode for letter in "wax+")
        if path == os.devnull or (path in files and not writes):
            data = _Sink() if path == os.devnull else io.BytesIO(files.read(path))
            return data if "b" in mode else io.TextIOWrapper(data, encoding or "utf-8", *args[:2], **kwargs)
        try:
            return real(file, mode, buffering, encoding, *args, **kwargs)
        except OSError:
            if writes or path in absent:
                problems.lacks((_NO_WRITING if writes else _LEFT_OUT).format(file))
            raise

    return open_


def _stat(files: Files, folders: Collection[str], absent: Collection[str]) -> Callable[..., os.stat_result]:
    real = os.stat

    @functools.wraps(real)
    def stat_(path: Any, **options: Any) -> os.stat_result:
        try:
            return real(path, **options)
        except FileNotFoundError:
            known = _absolute(path)
            if known in files or known in folders:
                mode, size = (stat.S_IFREG | 0o444, files.size(known)) if known in files else (stat.S_IFDIR | 0o555, 0)
                return os.stat_result((mode, 0, 0, 1, 0, 0, size, 0, 0, 0))
            if known in absent:
                problems.lacks(_LEFT_OUT.format(path))
            raise

    return stat_


def _guarded(function: Callable[..., Any], problem: str, applies: Callable[..., bool]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if not kwargs.get("path") and applies(*args):
                problems.lacks(problem.format(error.filename))
            raise

    return guarded


class _Sink(io.BytesIO):
    def write(self, data: Any) -> int:
        return len(data)


def _absolute(file: object) -> str:
    if not isinstance(file, str | bytes | os.PathLike):
        return ""
    return posixpath.normpath(posixpath.join(os.getcwd(), os.fsdecode(file)))
