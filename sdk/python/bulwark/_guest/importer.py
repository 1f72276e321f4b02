"""Imports in a trial: the project's modules, and whatever a library imports late."""

import importlib
import importlib.metadata
import importlib.util
import os
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from bulwark._guest import entropy, problems
from bulwark._guest.files import Files
from bulwark._guest.plan import BuildError, Plan

# A late import is compiled in the trial, on its fuel. Past this, running out would be the build's fault.
MAX_LATE_SOURCE_BYTES = 256 << 10


class Project:
    """The project's modules, compiled."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.roots = plan.roots
        self.absent = frozenset(plan.absent)
        self.sources = {path: (folder / path[1:]).read_bytes() for path in plan.sources}
        self.code = {path: _compile(source, path) for path, source in self.sources.items()}

    def names(self) -> set[str]:
        """The top-level modules, but for namespace packages, which yield to a library of the same name."""
        relative = (posixpath.relpath(path, root) for root in self.roots for path in self.sources)
        return {match[1] for path in relative if (match := re.fullmatch(r"(\w+)(/__init__)?\.py", path))}


def _compile(source: bytes, path: str) -> CodeType:
    try:
        return compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        hint = "a component runs on Python {}.{}".format(*sys.version_info)
        raise BuildError(f"{path[1:]}:{error.lineno}: {error.msg}", hint) from None


class _ProjectLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, project: Project) -> None:
        super().__init__(name, path)
        self._project = project

    def get_code(self, fullname: str) -> CodeType:
        return self._project.code[self.path]

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._project.sources[self.path])


class _LibraryLoader(SourceFileLoader):
    compiled_bytes = 0

    def get_data(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _LibraryLoader.compiled_bytes += len(source)
        if _LibraryLoader.compiled_bytes > MAX_LATE_SOURCE_BYTES:
            problem = (
                f"it imports over {MAX_LATE_SOURCE_BYTES >> 10} KiB of libraries that the build did not foresee;"
                f" add `import {_outermost_import(fullname)}` to the entry file"
            )
            problems.report(problem)
            raise ImportError(problem, name=fullname)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        _importing.append(module.__name__)
        try:
            with problems.probing():
                super().exec_module(module)
        finally:
            _importing.pop()


_importing: list[str] = []


def _outermost_import(name: str) -> str:
    return _importing[0] if _importing else name


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, folder: str, files: Files) -> None:
        self._folder, self._files = folder, files

    def read_text(self, filename: str) -> str | None:
        path = f"{self._folder}/{filename}"
        return self._files.read(path).decode() if path in self._files else None

    def locate_file(self, path: Any) -> Path:
        return Path(self._folder).parent.joinpath(path)


class Finder:
    """Takes the place of the one that looks on disk."""

    def __init__(self, project: Project, files: Files, unavailable: Mapping[str, str]) -> None:
        self._project, self._files, self._unavailable = project, files, unavailable
        self._roots = [*project.roots, *files.library_roots]
        self._distributions = sorted(folder for folder in files.folders if folder.endswith(".dist-info"))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in self._unavailable and _asked_by_project():
            problems.report(self._unavailable[name])
        portions = []
        for folder in self._roots if path is None else path:
            stem = posixpath.join(folder, name.rpartition(".")[2])
            for file in f"{stem}/__init__.py", f"{stem}.py":
                if loader := self._loader(name, file):
                    return importlib.util.spec_from_file_location(name, file, loader=loader)
                if file in self._project.absent and _asked_by_project():
                    problems.lacks(f"{file[1:]} is not in the component, since no `import` statement leads to it")
            if stem in self._files.folders:
                portions.append(stem)
        if not portions:
            return None
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = portions
        return namespace

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for folder in self._distributions:
            name = posixpath.basename(folder).partition("-")[0]
            if wanted is None or _normal(wanted) == _normal(name):
                yield _Distribution(folder, self._files)

    def _loader(self, name: str, file: str) -> SourceFileLoader | None:
        if file in self._project.code:
            return _ProjectLoader(name, file, self._project)
        return _LibraryLoader(name, file) if file in self._files else None


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _asked_by_project() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and "importlib" in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename in problems.project_files


_shadowed: list[str] = []


def install(project: Project, files: Files, unavailable: Mapping[str, str]) -> None:
    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder(project, files, unavailable)
    # Natively a project's `calendar.py` wins over the library's, which here is loaded already.
    own = {name for name in project.names() - {"bulwark", *sys.builtin_module_names} if not _is_frozen(name)}
    _shadowed.extend(name for name in sys.modules if name.partition(".")[0] in own)


def _is_frozen(name: str) -> bool:
    return FrozenImporter.find_spec(name) is not None


def give_home() -> None:
    """With no users to look up, `Path.home()` would raise, and SDKs look there for their settings."""
    os.environ.setdefault("HOME", "/home/agent")


def run_project(entry: str) -> ModuleType:
    """Runs the entry module, now that the environment, the clock and the random numbers are the trial's."""
    if entry not in sys.modules or _shadowed:
        problems.start_trial()
        entropy.reseed()
        give_home()
        sys.argv[:] = [f"{entry}.py"]
        while _shadowed:
            sys.modules.pop(_shadowed.pop(), None)
    return importlib.import_module(entry)
