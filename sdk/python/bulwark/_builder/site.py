"""The dependencies, unpacked for Wasm in the cache, and keyed by what was asked for."""

import hashlib
import json
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from bulwark._builder import graph
from bulwark._builder.pip import Pip
from bulwark._builder.requirements import Requirements
from bulwark._guest.plan import SITE, SITE_ARCHIVE, BuildError

MAX_UNPACKED_BYTES = 512 << 20
MAX_PACKED_BYTES = 64 << 20
_INDEX = "index.json"
_USELESS = (".so", ".pyd", ".dll", ".dylib", ".pyc", ".pyi", ".pth", "componentize-py.toml")


@dataclass(frozen=True)
class Installed:
    # Its modules, down to the first that is not a namespace. Unknown if it has no Wasm build.
    modules: list[str]
    # Why it was left out.
    obstacle: str | None
    # The version that it gets here, and the one that it would get natively, if it leads to a pydantic that differs.
    pydantic: list[str] | None


@dataclass(frozen=True)
class Site:
    folder: Path
    packages: dict[str, Installed]


def install(requirements: Requirements, cache: Path) -> Site:
    folder = cache / "python-dependencies" / _key(requirements)
    if not (folder / _INDEX).is_file():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fresh = Path(scratch, "fresh")
            _fill(fresh, requirements, Pip(requirements, Path(scratch)))
            _publish(fresh, folder)
    index = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
    return Site(folder, {name: Installed(**fields) for name, fields in index.items()})


def _publish(fresh: Path, folder: Path) -> None:
    """In one step, since builds may run at once."""
    if not (folder / _INDEX).is_file():
        shutil.rmtree(folder, ignore_errors=True)
    try:
        fresh.rename(folder)
    except OSError:
        if not (folder / _INDEX).is_file():
            raise


def _key(requirements: Requirements) -> str:
    asked = [(str(item.requirement), item.origin, item.options) for item in requirements.wanted]
    native = [sys.platform, *sys.version_info[:2]]
    digest = hashlib.sha256(json.dumps([asked, requirements.constraints, requirements.pip_options, native]).encode())
    # The code that lays out the folder counts too.
    for file in (*requirements.archives, Path(__file__), Path(graph.__file__)):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:24]


def _fill(folder: Path, requirements: Requirements, pip: Pip) -> None:
    native = pip.resolve() if requirements.wanted else {}
    packages = graph.fetch(requirements, native, pip)
    index, wheels = {}, []
    for name, package in sorted(packages.items()):
        pydantic = None
        if any(chain[-1] == "pydantic" for chain in graph.reach(name, packages)) and "pydantic" in native:
            versions = [packages["pydantic"].version, native["pydantic"].version]
            pydantic = versions if versions[0] != versions[1] else None
        modules = _modules(package.wheel) if package.wheel else []
        index[name] = Installed(modules, graph.obstacle(name, requirements, packages), pydantic)
        if package.wheel and not index[name].obstacle:
            wheels.append(package.wheel)
    _unpack(wheels, folder, requirements.shown)
    (folder / _INDEX).write_text(json.dumps({name: asdict(item) for name, item in index.items()}), encoding="utf-8")


def _members(wheel: zipfile.ZipFile) -> Iterator[tuple[str, zipfile.ZipInfo]]:
    """The files that go into site-packages, each with its path there."""
    for member in wheel.infolist():
        path = re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member.filename)
        parts = PurePosixPath(path).parts
        if path.startswith("/") or ".." in parts or "\\" in path or ":" in path:
            name = Path(wheel.filename or "").name
            raise BuildError(f"{name} holds {member.filename}, which would lie outside it", "do without that package")
        if not (member.is_dir() or path.endswith(_USELESS) or parts[0].endswith(".data")):
            yield path, member


def _modules(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        sources = [path for path, _ in _members(archive) if path.endswith(".py")]
    names = {path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in sources}
    return sorted(name for name in names if not any(name[: dot.start()] in names for dot in re.finditer(r"\.", name)))


def _unpack(wheels: list[Path], folder: Path, shown: str) -> None:
    """As files, for the imports of the build, and as one archive, for those of a trial."""
    (folder / SITE).mkdir(parents=True)
    unpacked_bytes = 0
    with zipfile.ZipFile(folder / SITE_ARCHIVE, "w", zipfile.ZIP_DEFLATED) as packed:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                for path, member in _members(archive):
                    unpacked_bytes += member.file_size
                    if unpacked_bytes > MAX_UNPACKED_BYTES:
                        raise BuildError(
                            f"{shown}: its packages pass {MAX_UNPACKED_BYTES >> 20} MiB", graph.ASK_FOR_LESS
                        )
                    if not (file := folder / SITE / path).exists():
                        file.parent.mkdir(parents=True, exist_ok=True)
                        file.write_bytes(data := archive.read(member))
                        packed.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)
    if (folder / SITE_ARCHIVE).stat().st_size > MAX_PACKED_BYTES:
        raise BuildError(f"{shown}: its packages pass {MAX_PACKED_BYTES >> 20} MiB when compressed", graph.ASK_FOR_LESS)
