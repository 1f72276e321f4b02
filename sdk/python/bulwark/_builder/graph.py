"""The dependencies as they are for Wasm: which there are, what pulled each in, and which cannot be had."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from bulwark._builder.pip import PYTHON_VERSION, Pip, Release, is_pure
from bulwark._builder.requirements import OWN_NAME, Requirements
from bulwark._guest.plan import BuildError

MAX_PACKAGES = 1_000
ASK_FOR_LESS = "give the entry file a requirements.txt of its own, with only what it imports"
# The last line of pydantic in pure Python, from its first release that runs on Python 3.14.
PYDANTIC = SpecifierSet(">=1.10.25,<2")
_STOOD_IN = {"jiter", OWN_NAME}
# Their only wheels are compiled, but they fall back to Python without the compiled part.
_OPTIONAL_SPEEDUPS = {"markupsafe", "pyyaml"}
_MARKERS = {
    "implementation_name": "cpython",
    "implementation_version": f"{PYTHON_VERSION}.0",
    "os_name": "posix",
    "platform_machine": "wasm32",
    "platform_python_implementation": "CPython",
    "platform_release": "0.0.0",
    "platform_system": "wasi",
    "platform_version": "0.0.0",
    "python_full_version": f"{PYTHON_VERSION}.0",
    "python_version": PYTHON_VERSION,
    "sys_platform": "wasi",
}


@dataclass
class Package:
    # None if it has no Wasm build.
    wheel: Path | None
    version: str = ""
    declared: list[Requirement] = field(default_factory=list)
    extras: set[str] = field(default_factory=set)

    def requirements(self) -> list[Requirement]:
        return [item for item in self.declared if applies(item, self.extras)]


def applies(requirement: Requirement, extras: set[str]) -> bool:
    marker = requirement.marker
    if canonicalize_name(requirement.name) in _STOOD_IN:
        return False
    return marker is None or any(marker.evaluate(_MARKERS | {"extra": extra}) for extra in ("", *extras))


def fetch(requirements: Requirements, native: dict[str, Release], pip: Pip) -> dict[str, Package]:
    """Walks the requirements with Wasm's markers, at the versions that were chosen natively."""
    plain = [
        release.pin
        for name, release in native.items()
        if name != "pydantic" and name not in _STOOD_IN and (not release.is_compiled or name in _OPTIONAL_SPEEDUPS)
    ]
    at_hand = {str(canonicalize_name(wheel.name.partition("-")[0])): wheel for wheel in pip.wheels(plain)}
    packages: dict[str, Package] = {}
    pending = [item.requirement for item in requirements.wanted if applies(item.requirement, set())]
    while pending:
        requirement = pending.pop(0)
        name = canonicalize_name(requirement.name)
        is_new = name not in packages
        if is_new:
            packages[name] = _read(_wheel(requirement, native.get(name), at_hand.get(name), pip))
        if is_new or not requirement.extras <= packages[name].extras:
            packages[name].extras |= requirement.extras
            pending += packages[name].requirements()
        if len(packages) > MAX_PACKAGES:
            raise BuildError(f"{requirements.shown} leads to more than {MAX_PACKAGES} packages", ASK_FOR_LESS)
    return packages


def _wheel(requirement: Requirement, native: Release | None, at_hand: Path | None, pip: Pip) -> Path | None:
    name = canonicalize_name(requirement.name)
    if at_hand:
        return at_hand if is_pure(at_hand.name) or name in _OPTIONAL_SPEEDUPS else None
    if name == "pydantic" and not (native and native.version in PYDANTIC):
        return pip.pure_wheel(f"pydantic{PYDANTIC}")
    if native and " @ " in native.pin:
        return None
    return pip.pure_wheel(native.pin if native else f"{name}{requirement.specifier}")


def _read(wheel: Path | None) -> Package:
    if wheel is None:
        return Package(None)
    with zipfile.ZipFile(wheel) as archive:
        member = next(name for name in archive.namelist() if name.partition("/")[2] == "METADATA")
        metadata = BytesHeaderParser().parsebytes(archive.read(member))
    return Package(wheel, metadata["Version"], [Requirement(text) for text in metadata.get_all("Requires-Dist", [])])


def reach(start: str, packages: dict[str, Package]) -> Iterator[list[str]]:
    """The shortest chain from `start` to each package that it needs, itself first."""
    seen, chains = {start}, [[start]]
    for chain in chains:
        yield chain
        for requirement in packages[chain[-1]].requirements():
            if (name := canonicalize_name(requirement.name)) not in seen:
                seen.add(name)
                chains.append([*chain, name])


def obstacle(start: str, requirements: Requirements, packages: dict[str, Package]) -> str | None:
    """Why a package cannot be in a component, and what pulled in the one at fault."""
    for chain in reach(start, packages):
        package = packages[chain[-1]]
        if package.wheel is None:
            return f"{chain[-1]} has compiled code and no Wasm build ({_origin(chain, requirements, packages)})"
        if need := _unmet_pydantic(package.requirements(), packages):
            return f"{_no_pydantic(need)} ({_origin(chain, requirements, packages)} → {need})"
        for item in requirements.wanted if chain[-1] == "pydantic" else []:
            if need := _unmet_pydantic([item.requirement], packages):
                return f"{_no_pydantic(need)} ({item.origin} → {need})"
    return None


def _unmet_pydantic(requirements: list[Requirement], packages: dict[str, Package]) -> str | None:
    for item in requirements:
        is_pydantic = canonicalize_name(item.name) == "pydantic" and "pydantic" in packages
        if is_pydantic and packages["pydantic"].wheel and packages["pydantic"].version not in item.specifier:
            return f"pydantic{item.specifier}"
    return None


def _no_pydantic(need: str) -> str:
    if any(Requirement(need).specifier.filter(f"1.10.{patch}" for patch in range(25))):
        return "a component needs pydantic 1.10.25 or later"
    return "pydantic 2 has compiled code and no Wasm build"


def _origin(chain: list[str], requirements: Requirements, packages: dict[str, Package]) -> str:
    routes = (
        [item.origin, *route]
        for item in requirements.wanted
        if (name := canonicalize_name(item.requirement.name)) in packages
        for route in reach(name, packages)
        if route[-1] == chain[0]
    )
    return " → ".join([*min(routes, key=len), *chain[1:]])
