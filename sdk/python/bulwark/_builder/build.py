"""The steps of a build. Whatever can be refused without Wasm is refused first, since that takes no time."""

from dataclasses import dataclass
from pathlib import Path

from bulwark._builder import component, entry, requirements, site, sources, supply
from bulwark._guest.plan import BuildError, Kind, Plan


@dataclass(frozen=True)
class Job:
    kind: Kind
    entry: Path
    out: Path
    wit: Path
    wasi: Path
    cache: Path


@dataclass(frozen=True)
class Built:
    inputs: list[Path]
    warnings: list[str]


def build(job: Job) -> Built:
    if not job.entry.is_file():
        raise BuildError(f"{job.entry.name} is not a file", "set `from` under [[builds]] to the entry file")
    wanted = requirements.nearest(job.entry.parent)
    project = sources.scan(job.entry, wanted.source_folders)
    function = entry.find(job.kind, project)

    inputs = set(project.files)
    if project.needs_libraries:
        if any(item.module == "zoneinfo" for item in project.imports):
            wanted.add("tzdata", "zoneinfo")  # There are no system files to find time zones in.
        installed = site.install(wanted, job.cache)
        inputs.update(wanted.files)
    else:
        installed = site.install(requirements.Requirements(), job.cache)
    warnings = supply.check(job.kind, project.imports, wanted, installed)

    plan = Plan(
        kind=job.kind,
        entry=project.entry,
        function=function,
        roots=[project.inside(root) for root in project.roots if root.is_relative_to(project.base)],
        sources=[project.inside(path) for path in project.files],
        absent=[project.inside(path) for path in project.other_files()],
        imports=supply.marked(project.imports, installed),
        attributes=sorted(project.attributes),
    )
    warnings += component.make(plan, project.base, installed.folder, job.wit, job.wasi, job.out)
    return Built(sorted(inputs), list(dict.fromkeys(warnings)))
