"""Holds the project's imports against what could be installed. A package that nothing imports is no obstacle."""

from packaging.utils import canonicalize_name

from bulwark._builder.requirements import Requirements
from bulwark._builder.site import Site
from bulwark._builder.sources import is_built_in
from bulwark._guest.plan import NO_VERDICT, BuildError, Import, Kind, elsewhere

_DOWNGRADE = (
    "the component gets pydantic {}, where a native install gets {}, which has no Wasm build."
    " Validation differs between them; require `pydantic<2` to have the same in both"
)


def check(kind: Kind, imports: list[Import], requirements: Requirements, site: Site) -> list[str]:
    """Refuses an import that is needed as the project starts and cannot be had, and warns of the others."""
    warnings = []
    for item in (item for item in imports if not is_built_in(item.module)):
        providers = [site.packages[name] for name in _providers(item, site)]
        obstacle = next((package.obstacle for package in providers if package.obstacle), None)
        if obstacle and item.need == "optional":
            warnings.append(f"{item.place}: the component does without {item.module}: {obstacle}")
        elif obstacle or (not providers and item.need != "optional"):
            error = _unusable(kind, item, obstacle) if obstacle else _missing(kind, item, requirements, site)
            if item.need == "now":
                raise error
            warnings.append(f"{error}; {NO_VERDICT}")
        elif versions := next((package.pydantic for package in providers if package.pydantic), None):
            warnings.append(_DOWNGRADE.format(*versions))
    return warnings


def marked(imports: list[Import], site: Site) -> list[Import]:
    """Marks as `missing` those that `check` has warned of, so that the runtime only has to report them."""
    return [
        item
        if is_built_in(item.module) or _is_supplied(item, site) or item.need != "later"
        else Import(item.module, item.names, item.place, "missing")
        for item in imports
    ]


def _is_supplied(item: Import, site: Site) -> bool:
    providers = _providers(item, site)
    return bool(providers) and not any(site.packages[name].obstacle for name in providers)


def _providers(item: Import, site: Site) -> list[str]:
    wanted = [f"{item.module}.{name}." for name in item.names if name != "*"] or [f"{item.module}."]

    def provides(module: str) -> bool:
        return any(name.startswith(f"{module}.") or f"{module}.".startswith(name) for name in wanted)

    found = [name for name, package in site.packages.items() if any(map(provides, package.modules))]
    # One with no Wasm build was never downloaded, so its name is all that there is to go by.
    top = canonicalize_name(item.module.partition(".")[0])
    guesses = {top, f"{top}-binary", f"py{top}", f"python-{top}"}
    return found or [name for name, package in site.packages.items() if name in guesses and not package.modules]


def _unusable(kind: Kind, item: Import, obstacle: str) -> BuildError:
    hint = elsewhere(kind)
    if "pydantic" in obstacle:
        hint = f"allow pydantic 1.10 if your code and its dependencies can use it; otherwise {hint}"
    return BuildError(f"{item.place}: {item.module} cannot run in Wasm: {obstacle}", hint)


def _missing(kind: Kind, item: Import, requirements: Requirements, site: Site) -> BuildError:
    problem = f"{item.place}: no package provides {item.module}"
    hint = f"add its package to {requirements.shown}"
    if compiled := [name for name, package in site.packages.items() if package.obstacle and not package.modules]:
        problem += f", unless it is one with no Wasm build ({', '.join(compiled)})"
        hint += f"; if it is one of those, {elsewhere(kind)}"
    return BuildError(problem, hint)
