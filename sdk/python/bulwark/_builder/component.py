"""Stages a plan, and has componentize-py make the component."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import bulwark
from bulwark._guest.plan import FINDINGS, PLAN, PROJECT, BuildError, Findings, Kind, Plan

# An import that never ends would otherwise hang the build.
MAX_SECONDS = 1_800
_APP = "bulwark_component"
_EXPORTS = {"agent": "WitWorld", "backend": "Service", "layers": "Middleware, WitWorld"}
_WORLDS = {
    "agent": "include bulwark:plugin/agent@0.1.0; import wasi:http/outgoing-handler@0.2.0;",
    "backend": "include bulwark:plugin/backend@0.1.0;",
    "layers": "include bulwark:plugin/layer@0.1.0; export doorbell: func(bell: future<u8>);",
}
_MARK = b"bulwark-runtime"
# An empty custom section: its id, its size, and its name.
_MARK_SECTION = bytes([0, len(_MARK) + 1, len(_MARK)]) + _MARK


def make(plan: Plan, project: Path, dependencies: Path, wit: Path, wasi: Path, out: Path) -> list[str]:
    """Writes `out`, and returns the warnings."""
    with tempfile.TemporaryDirectory(prefix="bulwark-build-") as temporary:
        scratch = Path(temporary)
        _stage_world(scratch / "wit", plan.kind, wit, wasi)
        _stage_code(scratch / "code", plan, project)
        ran = _componentize(scratch, dependencies)
        file = scratch / "code" / FINDINGS
        findings = Findings(**json.loads(file.read_text(encoding="utf-8"))) if file.is_file() else Findings()
        if findings.error:
            raise BuildError(findings.error, findings.hint)
        if ran.returncode != 0:
            raise RuntimeError(f"componentize-py failed:\n{ran.stderr.partition('Stack backtrace:')[0]}")
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes((scratch / "component.wasm").read_bytes() + _MARK_SECTION)
        return findings.warnings


def _stage_world(folder: Path, kind: Kind, wit: Path, wasi: Path) -> None:
    shutil.copytree(wit, folder / "deps" / "bulwark", copy_function=shutil.copyfile)
    for package in wasi.glob("*.wit"):
        shutil.copyfile(package, folder / "deps" / package.name)
    world = f"package bulwark:python;\nworld component {{ {_WORLDS[kind]} }}\n"
    (folder / "component.wit").write_text(world, encoding="utf-8")


def _stage_code(folder: Path, plan: Plan, project: Path) -> None:
    unused = shutil.ignore_patterns("__pycache__", "_builder")
    shutil.copytree(Path(bulwark.__file__).parent, folder / "bulwark", ignore=unused, copy_function=shutil.copyfile)
    for path in plan.sources:
        (copy := folder / PROJECT / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(project / path[1:], copy)
    (folder / PLAN).write_text(plan.dumps(), encoding="utf-8")
    app = f"from bulwark._guest import boot\nboot.prepare()\nfrom bulwark._guest.exports.{plan.kind} import "
    (folder / f"{_APP}.py").write_text(f"{app}{_EXPORTS[plan.kind]}\n", encoding="utf-8")


def _componentize(scratch: Path, dependencies: Path) -> "subprocess.CompletedProcess[str]":
    # With no virtual environment, it would mount the packages of whichever Python is on PATH.
    for libraries in "lib/python3/site-packages", "Lib/site-packages":
        (scratch / "no-venv" / libraries).mkdir(parents=True, exist_ok=True)
    tool = [sys.executable, "-I", "-c", "import sys, componentize_py; sys.exit(componentize_py.script())"]
    arguments = ["--quiet", "--wit-path", "wit", "--world", "component", "componentize", _APP]
    paths = ["--python-path", "code", "--python-path", str(dependencies), "--output", "component.wasm"]
    try:
        return subprocess.run(
            [*tool, *arguments, *paths],
            cwd=scratch,
            env=os.environ | {"VIRTUAL_ENV": str(scratch / "no-venv")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=MAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        hint = "look for a dependency that waits or loops as it is imported"
        raise BuildError(f"the build took more than {MAX_SECONDS // 60} minutes", hint) from None
