"""The errors of `bulwark build` that come before Wasm, and the wheel. sdk/python/tests has many more of the first."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.project import REPOSITORY, Project

pytestmark = pytest.mark.slow

MANIFEST = """
    name = "broken"
    tasks = ["Hello."]
    agent.component = "build/agent.wasm"
    builds = [{ component = "build/agent.wasm", from = "agent.py" }]
    rules = [{ says = "The agent does not crash." }]
    services.web.url = "https://web.example.com"
    endpoints.page = { service = "web", route = "GET /", effect = "read", reply.body = "Hello." }
"""
RUN = "\n\ndef run(task):\n    return task\n"
NATIVE = "`command = [...]` under [agent]"


@pytest.mark.parametrize(
    ("source", "requirements", "messages"),
    [
        ("def run(task)\n", "", ["agent.py:1:14: expected ':'"]),
        ("def main(task): ...", "", ["agent.py has no entry function", "@bulwark.agent"]),
        ("import openai" + RUN, "", ["agent.py:1: no package provides openai", "add its package to requirements.txt"]),
        (
            "import numpy" + RUN,
            "numpy",
            ["numpy has compiled code and no Wasm build (requirements.txt:1 → numpy)", NATIVE],
        ),
        (
            "import pydantic_settings" + RUN,
            "pydantic-settings>=2",
            [
                "pydantic 2 has compiled code and no Wasm build (requirements.txt:1 → pydantic-settings → pydantic",
                NATIVE,
            ],
        ),
    ],
    ids=["syntax", "entry", "missing", "numpy", "pydantic"],
)
def test_a_build_error_names_its_cause(project: Project, source: str, requirements: str, messages: list[str]) -> None:
    project.write("bulwark.toml", MANIFEST)
    project.write("agent.py", source)
    project.write("requirements.txt", requirements)
    printed = project.run("build", 2).stderr
    assert [message for message in messages if message not in printed] == [], printed
    assert not (project.folder / "build/agent.wasm").exists()


def test_the_wheel_installs_alone_and_imports(tmp_path: Path) -> None:
    source = shutil.copytree(REPOSITORY / "sdk/python", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--wheel-dir", tmp_path / "wheels", source], check=True)
    [wheel] = (tmp_path / "wheels").iterdir()
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-index", "--no-compile", wheel], check=True)
    code = "import bulwark.backend, bulwark.layer; print(bulwark.__file__); bulwark.agent(str.upper).main()"
    ran = subprocess.run([python, "-I", "-c", code], input="hello", capture_output=True, text=True, check=True)
    module, answer = ran.stdout.splitlines()
    assert answer == "HELLO"
    assert Path(module).is_relative_to(tmp_path / "venv")
    assert Path(module).with_name("py.typed").is_file()
