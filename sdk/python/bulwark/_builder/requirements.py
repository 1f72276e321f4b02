"""What a project says that it depends on: in requirements.txt, or in pyproject.toml and its lock file."""

import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from bulwark._guest.plan import BuildError

if sys.version_info >= (3, 11):  # noqa: UP036
    import tomllib
else:
    import tomli as tomllib

MAX_FILE_BYTES = 16 << 20
# `import bulwark` is always the builder's own copy.
OWN_NAME = "bulwark-sdk"
_OWN_FOLDER = ".bulwark-sdk"
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml")
_INDEX_OPTIONS = {"-i", "--index-url", "--extra-index-url", "--trusted-host", "--no-index", "--pre"}
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")


@dataclass(frozen=True)
class Wanted:
    requirement: Requirement
    origin: str
    # What follows it on its line: its hashes.
    options: str = ""


@dataclass
class Requirements:
    files: list[Path] = field(default_factory=list)
    wanted: list[Wanted] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    pip_options: list[str] = field(default_factory=list)
    # Wheels on disk, whose content counts.
    archives: list[Path] = field(default_factory=list)
    # Where the project's own packages may be. A requirement that is a folder is one, and is not installed.
    source_folders: list[Path] = field(default_factory=list)

    @property
    def shown(self) -> str:
        return self.files[0].name if self.files else "a requirements.txt beside the entry file"

    def add(self, text: str, origin: str) -> None:
        text, *options = re.split(r"\s+(?=--)", text, maxsplit=1)
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            hint = "write NAME, NAME==VERSION or NAME @ URL"
            raise BuildError(f"{origin}: `{text}` is not a requirement", hint) from None
        if canonicalize_name(requirement.name) == OWN_NAME:
            return
        if requirement.url and requirement.url.startswith("file:"):
            _add_path(self, Path(url2pathname(urlsplit(requirement.url).path)), origin)
        else:
            self.wanted.append(Wanted(requirement, origin, "".join(options)))


def nearest(start: Path) -> Requirements:
    """Looks in `start`, and then upwards as far as the repository's top."""
    found = Requirements()
    for folder in start, *start.parents:
        if (folder / "requirements.txt").is_file():
            _read_requirements(found, folder / "requirements.txt")
        elif (folder / "pyproject.toml").is_file():
            _read_pyproject(found, folder / "pyproject.toml", locked=True)
        if found.files:
            found.source_folders[:0] = [folder, folder / "src"]
        if found.files or (folder / ".git").exists():
            break
    return found


def _read_requirements(found: Requirements, file: Path, constraining: bool = False) -> None:
    if file in found.files:
        return
    found.files.append(file)
    for number, line in _logical_lines(_text(file)):
        origin = f"{file.name}:{number}"
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else (None, line)
        path = Path(os.path.normpath(file.parent / re.sub(r"\[.*\]$", "", value.strip("\"'"))))
        if option in ("-r", "--requirement", "-c", "--constraint"):
            if not path.is_file():
                raise BuildError(f"{origin}: {value} is not a file", "name a file, from this one's folder")
            _read_requirements(found, path, constraining or option in ("-c", "--constraint"))
        elif option in ("-f", "--find-links"):
            found.pip_options += [option, value if "://" in value else str(path)]
        elif option in _INDEX_OPTIONS:
            found.pip_options += filter(None, [option, value])
        elif option not in (None, "-e", "--editable"):
            continue  # It says how to install natively, such as --only-binary.
        elif constraining:
            found.constraints.append(value)
        elif "@" not in value and "://" not in value and re.search(r"^\.|[/\\]|\.whl$", value):
            _add_path(found, path, origin)
        elif named := re.fullmatch(r"\S+://\S+[#&]egg=([\w.-]+)\S*", value):
            found.add(f"{named[1]} @ {value}", origin)
        else:
            found.add(value, origin)


def _logical_lines(text: str) -> list[tuple[int, str]]:
    lines: list[tuple[int, str]] = []
    continues = False
    for number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        line = re.sub(r"\$\{(\w+)\}", lambda match: os.environ.get(match[1], match[0]), line)
        if continues:
            number, start = lines.pop()
            line = f"{start} {line}"
        continues = line.endswith("\\")
        lines.append((number, line.removesuffix("\\").strip()))
    return [(number, line) for number, line in lines if line]


def _add_path(found: Requirements, path: Path, origin: str) -> None:
    if _OWN_FOLDER in path.parts or path.name.startswith("bulwark_sdk-") or (path / "bulwark" / "_tool.py").is_file():
        return
    if path.is_dir():
        found.source_folders += [path, path / "src"]
        if (path / "pyproject.toml").is_file():
            _read_pyproject(found, path / "pyproject.toml", locked=False)
    elif path.is_file() and path.suffix == ".whl":
        found.files.append(path)
        found.archives.append(path)
        found.wanted.append(Wanted(Requirement(f"{path.name.partition('-')[0]} @ {path.as_uri()}"), origin))
    else:
        raise BuildError(f"{origin}: {path.name} is neither a folder nor a wheel", "check the path")


def _read_pyproject(found: Requirements, file: Path, locked: bool) -> None:
    document = _toml(file)
    poetry = _at(document, "tool", "poetry", "dependencies")
    if file in found.files or ("project" not in document and poetry is None):
        return  # It only configures tools.
    found.files.append(file)
    dependencies = _at(document, "project", "dependencies")
    if dependencies is None and isinstance(poetry, dict):
        # Poetry has its own syntax for versions, and its lock file has them all.
        dependencies = [name for name, spec in poetry.items() if name != "python" and not _at(spec, "optional")]
    if not isinstance(dependencies or [], list) or not all(isinstance(item, str) for item in dependencies or []):
        raise BuildError(f"{file.name}: project.dependencies is not a list of strings", "see PEP 621")
    for text in dependencies or []:
        name = re.split(r"[^\w.-]", text, maxsplit=1)[0]
        local = _at(document, "tool", "uv", "sources", name, "path") or _at(poetry, name, "path")
        if isinstance(local, str):
            _add_path(found, Path(os.path.normpath(file.parent / local)), file.name)
        else:
            found.add(text, file.name)
    lock = next((file.with_name(name) for name in _LOCKS if file.with_name(name).is_file()), None)
    if locked and lock:
        found.files.append(lock)
        found.constraints += _pins(_toml(lock))


def _pins(lock: dict[str, Any]) -> list[str]:
    packages = lock.get("package") or lock.get("packages") or []
    versions = [(package["name"], package["version"]) for package in packages if {"name", "version"} <= set(package)]
    # A lock that forks by platform lists a name more than once, and pip is left to choose.
    counts = Counter(name for name, _ in versions)
    return [f"{name}=={version}" for name, version in versions if counts[name] == 1]


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(file))
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{file.name}: {error}", "mend the file") from None


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BuildError(
                f"{file.name} is larger than {MAX_FILE_BYTES >> 20} MiB", "check that it is the right file"
            )
        data = file.read_bytes()
        # PowerShell's `pip freeze >` writes UTF-16.
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BuildError(f"{file.name} cannot be read: {error}", "it must be readable text, in UTF-8") from None
