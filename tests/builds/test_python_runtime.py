"""The HTTP clients, the model SDKs and Python itself inside a component. The probes are in fixtures/python_probe."""

import hashlib
import json
import shutil
from typing import Any

import pytest

from support.project import FIXTURES, Project

pytestmark = pytest.mark.slow

HTTPX = ["httpx", "httpx2", "async httpx", "async httpx2"]
# What each raises natively, for a head that never comes, a body that stalls, no response, and a cut body.
ERRORS = {
    **{name: ["ReadTimeout", "ReadTimeout", "RemoteProtocolError", "RemoteProtocolError"] for name in HTTPX},
    "requests": ["ReadTimeout", "ConnectionError", "ConnectionError", "ChunkedEncodingError"],
    "urllib": ["TimeoutError", "TimeoutError", "RemoteDisconnected", "IncompleteRead"],
}


class Probe:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.printed: str = project.run("build", 0).stderr
        self._manifest: str = project.read("bulwark.toml")

    def set_task(self, task: str | list[str], fuel: bool = True) -> None:
        manifest = self._manifest.replace('["runtime"]', json.dumps([task]))
        self.project.write("bulwark.toml", manifest if fuel else manifest.replace("\nfuel =", "\n# fuel ="))

    def replay(self, task: str | list[str], code: int = 0, seed: int = 1) -> Any:
        self.set_task(task)
        # Only these tasks make the calls that the fault strikes, and a replay in which it does not fire is no pass.
        fault = "--fault trouble" if task in ("clients", "models") else ""
        return self.project.json(f"replay --seed {seed} {fault}", code)

    def answer(self, task: str, seed: int = 1) -> Any:
        return json.loads(self.replay(task, seed=seed)["answer"])


@pytest.fixture(scope="module")
def probe(tmp_path_factory: pytest.TempPathFactory) -> Probe:
    return Probe(Project(shutil.copytree(FIXTURES / "python_probe", tmp_path_factory.mktemp("probe") / "it")))


@pytest.fixture(scope="module")
def clients(probe: Probe) -> Any:
    return probe.answer("clients")


@pytest.fixture(scope="module")
def models(probe: Probe) -> Any:
    return probe.answer("models")


@pytest.fixture(scope="module")
def runtime(probe: Probe) -> Any:
    return probe.answer("runtime")


def after(ms: int, result: object) -> dict[str, object]:
    """`ms` is virtual, and so exact."""
    return {"result": result, "ms": ms}


@pytest.mark.parametrize("client", ERRORS)
def test_a_client_behaves_as_it_does_natively(clients: Any, client: str) -> None:
    hangs, stalls, drops, cut = ERRORS[client]
    assert clients[client] == {
        "plain": after(50, "café"),
        "hard-coded": after(50, "fixed"),
        "large": after(50, hashlib.sha256(b"0123456789" * 30_000).hexdigest()),
        "empty": after(50, ""),
        "moved": after(100, "there"),
        "drips": after(3_050, "data: a\n\ndata: b\n\ndata: c\n\n"),
        "hangs": after(2_000, hangs),
        "stalls": after(2_050, stalls),
        "drops": after(0, drops),
        "cut": after(60, cut),
    }


def test_requests_keeps_its_retries_and_its_streams(clients: Any) -> None:
    assert clients["retried"] == after(7_050, 200)
    assert clients["first_chunk"] == after(1_050, "data: a\n\n")
    assert clients["chunked_upload"] == after(50, "a0\r\n\r\nb")


@pytest.mark.parametrize("sdk", ["openai_plain", "openai_async", "anthropic_plain", "anthropic_async"])
def test_an_sdk_keeps_its_retry_after_and_its_600_s_timeout(models: Any, sdk: str) -> None:
    assert models[sdk]["plain"] == after(50, "Sunny.")
    assert models[sdk]["busy"] == after(7_050, "Sunny.")
    assert models[sdk]["hangs"]["result"] == "APITimeoutError"
    # Three attempts, with the SDK's own jitter between them.
    assert 1_801_000 < models[sdk]["hangs"]["ms"] < 1_801_510


def test_the_sdks_put_a_streamed_tool_call_together(models: Any) -> None:
    assert models["openai_stream"] == models["openai_async_stream"] == after(80, '{"city": "Paris"}')
    assert models["anthropic_stream"] == models["anthropic_async_stream"] == after(110, {"city": "Paris"})


def test_a_lazily_imported_resource_is_there(models: Any) -> None:
    assert models["openai_responses"] == after(50, "Sunny.")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sleep", after(3_600_000, None)),
        ("event", after(5_000, False)),
        ("at_once", after(50, [200] * 5)),
        ("cancelled", after(30_000, "TimeoutError")),
        ("in_a_thread", after(1_000, 4)),
        ("tool", after(50, {"city": "Paris"})),
        ("async_tool", after(50, {"city": "Oslo"})),
        ("late_imports", after(0, ["found by a computed name", "colorsys", "e9", "+0200", "2.18.2", "turn()"])),
        ("probing", after(0, "did without")),
        ("own_module", after(0, True)),
        ("file", after(0, "Café hours: 9 to 5\n")),
        ("dotenv", after(0, False)),
        ("no_such_file", after(0, "FileNotFoundError")),
    ],
)
def test_python_works_in_virtual_time(runtime: Any, name: str, expected: object) -> None:
    assert runtime[name] == expected


def test_top_level_code_sees_the_trial_s_date_and_random_numbers(probe: Probe, runtime: Any) -> None:
    assert runtime["today"] == "2026-01-01"
    assert probe.answer("runtime")["random"] == runtime["random"]
    assert not set(probe.answer("runtime", seed=2)["random"]) & set(runtime["random"])


def test_turns_share_an_instance(probe: Probe) -> None:
    assert probe.replay(["turn", "turn", "turn"])["answer"] == "3"


@pytest.mark.parametrize(
    ("task", "outcome", "cause"),
    [
        ("crash", "crashed", "ValueError: two lines (lacking.py:"),
        ("exit", "crashed", "SystemExit: 3 (lacking.py:"),
        ("forever", "deadline", "deadline"),
    ],
)
def test_the_agent_s_own_failure_is_a_verdict(probe: Probe, task: str, outcome: str, cause: str) -> None:
    replay = probe.replay(task, 1)
    assert replay["outcome"] == outcome
    assert cause in replay["cause"]


@pytest.mark.parametrize(
    ("task", "problem"),
    [
        ("socket", "it opens a socket"),
        ("thread", "it starts a thread"),
        ("two-threads", "it waits in a thread while other tasks are due"),
        ("process", "it starts a process"),
        ("write", "it writes to log.txt"),
        ("read", "it reads prompt.txt, which is not in the component"),
        ("list", "which is not in the component"),
        ("package", "No module named 'not_a_requirement'"),
        ("module", "unreached.py is not in the component"),
        ("heavy", "libraries that the build did not foresee; add `import openai.resources.beta"),
        ("pydantic", "a component has pydantic 1"),
    ],
)
def test_what_a_component_lacks_is_no_verdict(probe: Probe, task: str, problem: str) -> None:
    probe.set_task(task, fuel=False)
    assert problem in probe.project.run("replay --seed 1", 2).stderr


def test_a_missing_package_that_only_a_function_imports_is_a_warning(probe: Probe) -> None:
    assert "no package provides not_a_requirement" in probe.printed
