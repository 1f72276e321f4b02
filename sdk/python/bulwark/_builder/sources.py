"""The project's own modules: those that imports lead to from the entry file."""

import ast
import importlib.util
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bulwark._builder.imports import Statement, statements, weaker
from bulwark._guest.plan import BuildError, Import, Need

MAX_MODULES = 5_000
MAX_SOURCE_BYTES = 32 << 20
MAX_OTHER_FILES = 5_000
_NOT_THE_PROJECTS = {"__pycache__", "build", "node_modules", "site-packages", "target", "venv"}
# The component's standard library is that of Python 3.14, whichever Python builds it.
_ADDED = {"annotationlib", "compression", "tomllib"}
_BUILT_IN = {"bulwark", "jiter", *sys.stdlib_module_names, *_ADDED}


def is_built_in(module: str) -> bool:
    return module.partition(".")[0] in _BUILT_IN


@dataclass
class Project:
    entry_file: Path
    entry: str
    roots: list[Path]
    files: dict[Path, ast.Module] = field(default_factory=dict)
    imports: list[Import] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    computes_imports: bool = False
    # The folder that is `/` in the component.
    base: Path = Path()

    @property
    def needs_libraries(self) -> bool:
        return self.computes_imports or any(
            item.module == "zoneinfo" or not is_built_in(item.module) for item in self.imports
        )

    def inside(self, path: Path) -> str:
        return "/" + "/".join(path.relative_to(self.base).parts)

    def shown(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.entry_file.parent)).as_posix()

    def other_files(self) -> list[Path]:
        return list(itertools.islice((path for path in _walk(self.base) if path not in self.files), MAX_OTHER_FILES))


def scan(entry_file: Path, more_roots: list[Path]) -> Project:
    top, parts = entry_file.parent, [] if entry_file.stem == "__init__" else [entry_file.stem]
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top, parts = top.parent, [top.name, *parts]
    if "." in entry_file.stem or parts == ["bulwark"]:
        raise BuildError(f"{entry_file.name} cannot be imported under that name", "rename it, to agent.py say")
    project = Project(entry_file, ".".join(parts), list(dict.fromkeys([top, entry_file.parent, *more_roots])))
    scanner = _Scanner(project)
    scanner.run()
    project.base = Path(os.path.commonpath([top, *scanner.roots_used]))
    return project


class _Scanner:
    def __init__(self, project: Project) -> None:
        self.roots_used: set[Path] = set()
        self._project = project
        self._seen: set[tuple[str, Need]] = set()
        self._pending: list[tuple[str, Path, Need]] = []
        self._bytes = 0

    def run(self) -> None:
        project = self._project
        if "." in project.entry:
            self._reach(project.entry.rpartition(".")[0], "now")
        self._pending.append((project.entry, project.entry_file, "now"))
        while self._pending:
            name, path, need = self._pending.pop(0)
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            for statement in statements(self._parse(path).body):
                self._follow(statement._replace(need=weaker(need, statement.need)), package, path)

    def _follow(self, statement: Statement, package: str, importer: Path) -> None:
        place, need = f"{self._project.shown(importer)}:{statement.line}", statement.need
        try:
            name = importlib.util.resolve_name(statement.module, package)
        except ImportError:
            if need != "now":
                return
            raise BuildError(
                f"{place}: this relative import leads out of any package",
                "import the module by its name, or give its folder an __init__.py",
            ) from None
        if statement.computed:
            self._project.computes_imports = True
            for member in self._members(name):
                self._reach(member, need)
        elif not any([self._reach(module, need) for module in (name, *(f"{name}.{n}" for n in statement.names))]):
            if self._locate(name.partition(".")[0]) is None:
                self._project.imports.append(Import(name, statement.names, place, need))
            elif need == "now":
                raise BuildError(
                    f"{place}: the project has no module {name}", "check its name, and that it is a .py file"
                )

    def _reach(self, name: str, need: Need) -> bool:
        """Takes in a module with the packages above it, if it is the project's."""
        if self._locate(name) is None:
            return False
        for module in itertools.accumulate(name.split("."), "{}.{}".format):
            if (found := self._locate(module)) and (module, need) not in self._seen:
                self._seen.add((module, need))
                self.roots_used.add(found[0])
                self._pending.append((module, found[1], need))
        return True

    def _locate(self, name: str) -> tuple[Path, Path] | None:
        if not name or name.partition(".")[0] == "bulwark":
            return None
        for root in self._project.roots:
            stem = root.joinpath(*name.split("."))
            for file in stem / "__init__.py", stem.with_name(f"{stem.name}.py"):
                if os.path.isfile(file):
                    return root, file
        return None

    def _members(self, package: str) -> list[str]:
        folders = [root.joinpath(*package.split(".")) for root in self._project.roots] if package else []
        files = (file for folder in folders for pattern in ("*.py", "*/__init__.py") for file in folder.glob(pattern))
        stems = {file.parent.name if file.stem == "__init__" else file.stem for file in files}
        return [package, *(f"{package}.{stem}" for stem in sorted(stems))]

    def _parse(self, path: Path) -> ast.Module:
        project = self._project
        if path not in project.files:
            self._bytes += path.stat().st_size
            if len(project.files) >= MAX_MODULES or self._bytes > MAX_SOURCE_BYTES:
                limit = f"{MAX_MODULES} modules or {MAX_SOURCE_BYTES >> 20} MiB"
                raise BuildError(f"{project.shown(path)} takes the project past {limit}", "import less of it")
            tree = project.files[path] = _syntax(path, project.shown(path))
            project.attributes.update(node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        return project.files[path]


def _syntax(path: Path, shown: str) -> ast.Module:
    hint = "mend the file; it was read by Python {}.{}".format(*sys.version_info)
    try:
        source = path.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Parsing alone would miss a stray `await` or `return`.
            compile(source, shown, "exec", dont_inherit=True)
            return ast.parse(source, shown)
    except SyntaxError as error:
        place = ":".join(str(part) for part in (shown, error.lineno, error.offset) if part)
        raise BuildError(f"{place}: {error.msg}", hint) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise BuildError(f"{shown}: {error or 'it is nested too deeply'}", hint) from None
    except OSError as error:
        raise BuildError(f"{shown} cannot be read: {error.strerror}", "check its permissions") from None


def _walk(base: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(base):
        subfolders[:] = sorted(name for name in subfolders if name not in _NOT_THE_PROJECTS and name[0] != ".")
        yield from (Path(folder, name) for name in sorted(names) if name[0] != ".")
