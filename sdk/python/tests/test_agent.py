import asyncio
import os
import subprocess
import sys
from pathlib import Path

import bulwark
import pytest

PACKAGE = Path(bulwark.__file__).parent.parent
PROGRAM = """
import bulwark

@bulwark.agent
{}def run(task):
    print("thinking")
    return {}

if __name__ == "__main__":
    run.main()
"""


def python(code: str, task: str = "") -> "subprocess.CompletedProcess[str]":
    env = os.environ | {"PYTHONPATH": str(PACKAGE), "PYTHONIOENCODING": "ascii"}
    return subprocess.run([sys.executable, "-c", code], input=task, env=env, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize("kind", ["", "async "])
def test_main_reads_the_task_and_prints_only_the_answer(kind: str) -> None:
    ran = python(PROGRAM.format(kind, "task.upper()"), "café")
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "CAFÉ\n", "thinking\n")


@pytest.mark.parametrize(("result", "cause"), [("1 / 0", "ZeroDivisionError"), ("None", "as a str, not NoneType")])
def test_a_failure_is_a_crash(result: str, cause: str) -> None:
    ran = python(PROGRAM.format("", result))
    assert (ran.returncode, ran.stdout) == (1, "")
    assert cause in ran.stderr


def test_an_agent_is_still_its_function() -> None:
    @bulwark.agent
    async def echo(task: str) -> str:
        """Repeats."""
        return task

    assert asyncio.run(echo("hello")) == "hello"
    assert echo.__doc__ == "Repeats."


def test_a_function_that_cannot_take_the_task_is_refused() -> None:
    with pytest.raises(TypeError, match="takes one argument, the task"):
        bulwark.agent(lambda: "")  # type: ignore[misc,arg-type]


def test_importing_the_package_is_light() -> None:
    ran = python("import sys; before = set(sys.modules); import bulwark; print(*set(sys.modules) - before)")
    loaded = set(ran.stdout.split())
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"bulwark"}
    assert not loaded & {"asyncio", "bulwark.layer", "bulwark._guest", "bulwark._builder"}
