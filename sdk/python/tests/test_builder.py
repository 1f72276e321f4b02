"""The builder up to the point where Wasm begins, with wheels that the tests make in place of an index."""

import json
import textwrap
import zipfile
from pathlib import Path
from typing import Any

import pytest
from bulwark._builder import component, requirements, sources
from bulwark._builder.__main__ import main
from bulwark._guest.plan import Plan
from packaging.tags import sys_tags

RUN = "\ndef run(task): ...\n"
COMPILED = str(next(sys_tags()))
WHEELS = {
    "fast-1.0": (COMPILED, []),
    "plotter-1.0": ("py3-none-any", ["fast"]),
    "pydantic-1.10.27": ("py3-none-any", []),
    "pydantic-2.9.0": ("py3-none-any", ["fast"]),
    "lenient-1.0": ("py3-none-any", ["pydantic<3", "fast; sys_platform != 'wasi'", "extra_part; extra == 'more'"]),
    "extra_part-1.0": ("py3-none-any", []),
    "strict-1.0": ("py3-none-any", ["pydantic>=2"]),
}
ALL = "plotter\nlenient[more]\nstrict\n./.bulwark-sdk/python\nbulwark-sdk\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Holds the wheels, and the cache."""
    folder = tmp_path_factory.mktemp("shared")
    for release, (tag, needs) in WHEELS.items():
        name, version = release.split("-")
        metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {n}" for n in needs)]
        with zipfile.ZipFile(folder / f"{release}-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
            wheel.writestr(f"{release}.dist-info/METADATA", "\n".join([*metadata, "Provides-Extra: more"]))
            wheel.writestr(f"{release}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}")
    return folder


class Builder:
    def __init__(self, folder: Path, shared: Path) -> None:
        self.folder, self._shared = folder, shared
        self.plan: Plan
        self.site: Path
        (folder / ".git").mkdir(parents=True)

    def write(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def require(self, text: str) -> None:
        self.write({"requirements.txt": f"{text}\n--no-index\n--find-links {self._shared}\n"})

    def build(self, source: str, code: int, kind: str = "agent", entry: str = "agent.py") -> Any:
        self.write({entry: source})
        report = self.folder.parent / "report.json"
        paths = {"entry": self.folder / entry, "cache": self._shared / "cache é", "report": report}
        arguments = [f"--{name}={paths.get(name, self.folder)}" for name in (*paths, "out", "wit", "wasi")]
        assert main([f"--kind={kind}", *arguments]) == code, report.read_text()
        return json.loads(report.read_text())

    def make(self, plan: Plan, project: Path, dependencies: Path, *_: Path) -> list[str]:
        self.plan, self.site = Plan.loads(plan.dumps()), dependencies / "site"
        return []


@pytest.fixture
def builder(tmp_path: Path, shared: Path, monkeypatch: pytest.MonkeyPatch) -> Builder:
    builder = Builder(tmp_path / "my agent é", shared)
    monkeypatch.setattr(component, "make", builder.make)
    return builder


@pytest.mark.parametrize(
    ("source", "function"),
    [
        ("async def run(task, verbose=False): ...", "run"),
        ("from json import dumps as run", "run"),
        ("import bulwark as b\n@b.agent\ndef answer(task): ...\ndef run(): ...", "answer"),
        ("from bulwark import agent\nanswer = agent(str.upper)", "answer"),
    ],
)
def test_the_entry_function_is_found(builder: Builder, source: str, function: str) -> None:
    builder.build(source, 0)
    assert builder.plan.function == function


@pytest.mark.parametrize(
    ("kind", "source", "error"),
    [
        ("agent", "def run(task:\n", "agent.py:1:8: '(' was never closed"),
        ("agent", "def run(task):\n    await task", "agent.py:2:5: 'await' outside async function"),
        ("agent", "def main(task): ...", "agent.py has no entry function"),
        ("agent", "def run(): ...", "agent.py:1: `run` must take one argument, the task"),
        (
            "agent",
            "from bulwark import agent\na = agent(str)\nb = agent(str)",
            "agent.py marks more than one agent: a, b",
        ),
        ("agent", "from . import x" + RUN, "agent.py:1: this relative import leads out of any package"),
        ("agent", "import nowhere" + RUN, "agent.py:1: no package provides nowhere"),
        ("backend", RUN, "agent.py has no subclass of bulwark.backend.Backend"),
        ("layers", RUN, "agent.py has no subclass of bulwark.layer.Layer"),
    ],
)
def test_a_mistake_in_the_source_is_named(builder: Builder, kind: str, source: str, error: str) -> None:
    report = builder.build(source, 2, kind)
    assert report["error"] == error
    assert report["hint"]


def test_only_the_modules_that_imports_lead_to_go_in(builder: Builder) -> None:
    builder.write(
        {
            "pyproject.toml": "[project]\nname = 'shop'",
            "src/shop/__init__.py": "",
            "src/shop/tools.py": "def later():\n    import shop.lazy",
            "src/shop/lazy.py": "import csv",
            "src/shop/unused.py": "this is not Python",
            "src/plugins/one.py": "",
        }
    )
    source = """
        import importlib, typing
        from . import tools
        if typing.TYPE_CHECKING:
            import nowhere
        try:
            import optional
        except ImportError:
            pass
        def run(task): importlib.import_module(f"plugins.{task}")
        if __name__ == "__main__":
            import nowhere
    """
    report = builder.build(source, 0, entry="src/shop/agent.py")
    plan = builder.plan
    modules = ["/plugins/one.py", "/shop/__init__.py", "/shop/agent.py", "/shop/lazy.py", "/shop/tools.py"]
    assert (plan.entry, sorted(plan.sources), plan.absent) == ("shop.agent", modules, ["/shop/unused.py"])
    needs = {item.module: item.need for item in plan.imports}
    assert needs == {"importlib": "now", "typing": "now", "optional": "optional", "csv": "later"}
    files = ["pyproject.toml", *(f"src{module}" for module in modules)]
    assert report == {"inputs": [str(builder.folder / name) for name in files], "warnings": []}


def test_a_project_past_the_limit_is_refused(builder: Builder, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sources, "MAX_MODULES", 1)
    builder.write({"other.py": ""})
    assert builder.build("import other" + RUN, 2)["error"].startswith("other.py takes the project past 1 modules")


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("plotter", "fast has compiled code and no Wasm build (requirements.txt:1 → plotter → fast)"),
        ("fast", "fast has compiled code and no Wasm build (requirements.txt:1 → plotter → fast)"),
        ("strict", "pydantic 2 has compiled code and no Wasm build (requirements.txt:3 → strict → pydantic>=2)"),
    ],
)
def test_a_dependency_with_no_wasm_build_is_traced(builder: Builder, module: str, cause: str) -> None:
    builder.require(ALL)
    report = builder.build(f"import {module}" + RUN, 2)
    assert report["error"] == f"agent.py:1: {module} cannot run in Wasm: {cause}"
    assert "`command = [...]` under [agent]; see docs/concepts/native-agents.md" in report["hint"]


def test_what_nothing_imports_is_no_obstacle_and_pydantic_1_is_a_warning(builder: Builder) -> None:
    builder.require(ALL)
    downgrade, later = builder.build("import lenient\ndef run(task):\n    import plotter", 0)["warnings"]
    assert downgrade.startswith("the component gets pydantic 1.10.27, where a native install gets 2.9.0")
    assert later.startswith("agent.py:3: plotter cannot run in Wasm")
    assert [item.need for item in builder.plan.imports] == ["now", "missing"]
    assert {path.parent.name for path in builder.site.glob("*/*.py")} == {"lenient", "extra_part", "pydantic"}


def test_a_project_s_own_pydantic_2_is_refused_and_its_pydantic_1_is_quiet(builder: Builder) -> None:
    builder.require("lenient\npydantic==2.9.0")
    assert "(requirements.txt:2 → pydantic==2.9.0)" in builder.build("import lenient" + RUN, 2)["error"]
    builder.require("lenient\npydantic<2")
    assert builder.build("import lenient" + RUN, 0)["warnings"] == []


def test_a_package_that_does_not_exist_is_named(builder: Builder) -> None:
    builder.require("plotter==9")
    error = builder.build("import plotter" + RUN, 2)["error"]
    assert error == "requirements.txt: pip cannot install it: No matching distribution found for plotter==9"


def test_a_requirements_file_is_read_as_pip_would(builder: Builder) -> None:
    builder.write(
        {
            "requirements.txt": "-r more/base.txt  # shared\n-c pins.txt\n-e ./lib\na==1 \\\n  --hash=sha256:00\n",
            "more/base.txt": "b[x]>=2; python_version > '3'\n-r ../requirements.txt",
            "pins.txt": "c<4",
            "lib/pyproject.toml": "[project]\ndependencies = ['d']",
        }
    )
    found = requirements.nearest(builder.folder / "more")
    assert [(item.requirement.name, item.origin, item.options) for item in found.wanted] == [
        ("b", "base.txt:1", ""),
        ("d", "pyproject.toml", ""),
        ("a", "requirements.txt:4", "--hash=sha256:00"),
    ]
    assert (found.constraints, len(found.files)) == (["c<4"], 4)
    assert builder.folder / "lib" in found.source_folders


def test_a_lock_file_pins_the_versions(builder: Builder) -> None:
    lock = "".join(f"[[package]]\nname = '{name}'\nversion = '{version}'\n" for name, version in ("a1", "b1", "b2"))
    builder.write({"pyproject.toml": "[project]\ndependencies = ['a', 'bulwark_sdk']", "uv.lock": lock})
    found = requirements.nearest(builder.folder)
    assert ([item.requirement.name for item in found.wanted], found.constraints) == (["a"], ["a==1"])


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("requirements.txt", "\nopenai = 3", "requirements.txt:2: `openai = 3` is not a requirement"),
        ("requirements.txt", "-r gone.txt", "requirements.txt:1: gone.txt is not a file"),
        ("requirements.txt", "./gone", "requirements.txt:1: gone is neither a folder nor a wheel"),
        ("pyproject.toml", "[project", "pyproject.toml: Expected ']'"),
        ("pyproject.toml", "project.dependencies = 1", "pyproject.toml: project.dependencies is not a list"),
    ],
)
def test_a_mistake_in_the_requirements_is_named(builder: Builder, name: str, text: str, error: str) -> None:
    builder.write({name: text})
    assert builder.build(RUN, 2)["error"].startswith(error)
