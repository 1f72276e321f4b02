"""Everything that happens at build time."""

import gc
import importlib
import io
import json
import pkgutil
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

from bulwark._guest import entropy, files, guards, importer, preload, problems, rehearsal, stand_ins
from bulwark._guest.plan import FINDINGS, PLAN, PROJECT, SITE, SITE_ARCHIVE, BuildError, Findings, Plan

# Where componentize-py mounts the standard library, and then each folder that it is given.
STDLIB = "/python"
STAGING = Path("/0")
DEPENDENCIES = Path("/1")


def prepare() -> None:
    """Fills the snapshot."""
    plan = Plan.loads((STAGING / PLAN).read_text(encoding="utf-8"))
    findings = Findings()
    # The build fails if Python prints more than a few kilobytes.
    show, warnings.showwarning = warnings.showwarning, lambda *args, **kwargs: None
    try:
        _prepare(plan, findings)
    except BuildError as error:
        findings.error, findings.hint = str(error), error.hint
        raise SystemExit from None
    finally:
        warnings.showwarning = show
        with io.FileIO(STAGING / FINDINGS, "w") as file:
            file.write(json.dumps(asdict(findings)).encode())


def _prepare(plan: Plan, findings: Findings) -> None:
    gc.disable()  # Imports make little garbage, and looking for it would slow them.
    site = str(DEPENDENCIES / SITE)
    sys.path.insert(sys.path.index(str(DEPENDENCIES)), site)
    sys.path.remove(str(DEPENDENCIES))
    project = importer.Project(plan, STAGING / PROJECT)
    importer.give_home()
    stand_ins.install()
    guards.install()
    entropy.watch()
    importlib.import_module(f"bulwark._guest.exports.{plan.kind}").prepare(plan)
    # componentize-py imports all of the bindings after this, when imports no longer look on disk.
    for binding in pkgutil.walk_packages(importlib.import_module("wit_world").__path__, "wit_world."):
        importlib.import_module(binding.name)
    unavailable = preload.imports(plan, findings)
    if plan.kind == "agent":
        rehearsal.rehearse()

    stored = files.Files(project.sources)
    stored.add_library(STDLIB, files.pack_stdlib(STDLIB))
    stored.add_library(site, (DEPENDENCIES / SITE_ARCHIVE).read_bytes())
    importer.install(project, stored, unavailable)
    files.install(stored, project.absent)
    problems.project_files = frozenset(plan.sources)
    for stream in sys.stdout, sys.stderr:
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # A collection that walked the snapshot would copy every page of it, in every trial.
    gc.collect()
    gc.freeze()
    gc.enable()
