"""The TypeScript SDK. A component takes long to build and to compile, so the tests share three."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.project import FIXTURES, REPOSITORY, Project

pytestmark = pytest.mark.slow

SDKS = ["openai", "anthropic", "ai"]
WEATHER = "It is 21 in Málaga"
AS_COMPONENT = re.compile(r'^component = "build/agent.wasm".*\n(files = .*\n)?', re.MULTILINE)


def on_node(variable):
    """The environment in which `node` and `npm` are those of OLD_NODE or NEW_NODE."""
    return {"PATH": f"{Path(os.environ[variable]).parent}{os.pathsep}{os.environ['PATH']}"}


def command(folder, *arguments, task=""):
    ran = subprocess.run(
        arguments, cwd=folder, env=os.environ | on_node("NEW_NODE"), input=task, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


class Target(Project):
    """A built copy of a target, whose manifest each run may vary."""

    def __init__(self, source, folder, package, node):
        super().__init__(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("node_modules", "build")))
        self.write("package.json", re.sub(r'"file:.*"', json.dumps(f"file:{package}"), self.read("package.json")))
        self.manifest = self.read("bulwark.toml")
        self.built = self.run("build", 0, env=on_node(node))

    def vary(self, *, task=None, native=False):
        manifest = self.manifest.replace('tasks = ["loaded"]', f"tasks = [{json.dumps(task)}]")
        if native:
            manifest = AS_COMPONENT.sub(f"command = {json.dumps([os.environ['NEW_NODE'], 'agent.ts'])}\n", manifest, 1)
            manifest = manifest.replace('[[builds]]\ncomponent = "build/agent.wasm"\nfrom = "agent.ts"\n', "")
        self.write("bulwark.toml", manifest)
        return self

    def replay(self, task, fault=None, *, code=0, seed=1, native=False):
        options = f"--seed {seed} --tries 1" + (f" --fault {fault}" if fault else "")
        return self.vary(task=task, native=native).json(f"replay {options}", code)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    command(REPOSITORY / "sdk" / "typescript", "npm", "pack", "--pack-destination", folder)
    [tarball] = folder.glob("*.tgz")
    return tarball


@pytest.fixture(scope="module")
def support(tmp_path_factory, package):
    folder = tmp_path_factory.mktemp("support") / "my agent é"
    return Target(REPOSITORY / "targets" / "ts-support", folder, package, "OLD_NODE")


@pytest.fixture(scope="module")
def probe(tmp_path_factory, package):
    folder = tmp_path_factory.mktemp("probe") / "my agent é"
    return Target(FIXTURES / "typescript_probe", folder, package, "NEW_NODE")


def sent_at_ms(replay):
    return [event["at_ms"] for event in replay["events"] if event["kind"] == "sent"]


def verdicts(scorecard):
    faults = {
        fault["name"]: (fault["fired"], [(it["seed"], it["outcome"], it["rules"]) for it in fault["failures"]])
        for fault in scorecard["faults"]
    }
    return scorecard["baseline"]["passed"], faults


def test_the_package_installs_alone_and_runs_an_agent(project, package):
    project.write("package.json", '{ "type": "module" }')
    command(project.folder, "npm", "install", "--no-audit", "--no-fund", package)
    project.write(
        "agent.ts",
        """
        import { agent } from "@bulwark/sdk";
        import { startBackend } from "@bulwark/sdk/backend";

        const world = startBackend(() => ({ serve: ({ text }) => ({ body: text.toUpperCase() }) }));
        export default agent((task: string) => world.serve("shout", { body: task }).text);
        """,
    )
    assert command(project.folder, "node", "agent.ts", task="é") == "É\n"
    modules = project.folder / "node_modules"
    assert [path.name for path in modules.glob("[!.]*")] == ["@bulwark"]
    assert [path.name for path in modules.glob("@bulwark/sdk/dist/*") if path.is_dir()] == ["backend"]


@pytest.mark.parametrize("name", ["support", "probe"])
def test_the_sources_check_against_the_packages_types(request, name):
    modules = REPOSITORY / "sdk" / "typescript" / "node_modules"
    folder = request.getfixturevalue(name).folder
    assert command(folder, modules / ".bin" / "tsc", "--typeRoots", modules / "@types") == ""


def test_the_example_fails_with_a_stable_digest_and_natively_on_the_same_seeds(support):
    scorecard = support.vary().json("chaos --trials 6 --jobs 1", 1)
    broken = {
        fault["name"]: {rule for failure in fault["failures"] for rule in failure["rules"]}
        for fault in scorecard["faults"]
    }
    assert broken == {
        "slow-receipt": {"Never refund more than is owed."},
        "shop-outage": {"Every run completes."},
        "cut-stream": {"Every run completes."},
        "model-rate-limit": set(),
    }
    assert scorecard["hermetic"] and scorecard["baseline"]["passed"] == 6
    assert support.json("chaos --trials 6 --jobs 2", 1)["digest"] == scorecard["digest"]

    native = support.vary(native=True).json("chaos --trials 6 --jobs 2", 1)
    assert native["native"]["clock"] == "virtual"
    assert verdicts(native) == verdicts(scorecard)


def test_the_playbook_proves_the_example(support):
    result = support.vary().json("fix --trials 10 --slo 0.8", 0)
    assert result["proven"]
    accepted = {attempt["fix"] for attempt in result["attempts"] if attempt["accepted"]}
    assert accepted == {"idempotency", "backoff", "whole-stream"}


def test_a_backend_gives_its_task_ledger_and_notes(support):
    replay = support.vary().json("replay --seed 1", 0)
    [refund] = replay["ledger"]["refunds"]
    assert refund["order_id"] in replay["task"]
    assert f"paid {refund['cents']} cents" in json.dumps(replay["events"])


@pytest.mark.parametrize("sdk", SDKS)
def test_an_sdk_calls_a_tool_and_streams(probe, sdk):
    assert json.loads(probe.replay(sdk, "split-stream")["answer"]) == WEATHER
    assert "terminated" in probe.replay(sdk, "cut-stream", code=1)["cause"]


@pytest.mark.parametrize("sdk", SDKS)
def test_an_sdk_retries(probe, sdk):
    limited = probe.replay(sdk, "rate-limit")
    assert sent_at_ms(limited)[:2] == [0, 17_000]
    assert limited["answer"] == probe.replay(sdk, "reset")["answer"]


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
@pytest.mark.parametrize(("option", "timeout_ms"), [("", 600_000), (" 2000", 2000)])
def test_an_sdk_times_out_in_virtual_time_and_retries(probe, sdk, option, timeout_ms):
    replay = probe.replay(sdk + option, "hang")
    # The first backoff is half a second, less up to a quarter.
    assert 375 <= sent_at_ms(replay)[1] - timeout_ms <= 500
    assert json.loads(replay["answer"]) == WEATHER


def test_vercels_ai_times_out(probe):
    replay = probe.replay("ai 2000", "hang", code=1)
    assert (replay["elapsed_ms"], replay["cause"].split(":")[0]) == (2000, "TimeoutError")


@pytest.mark.parametrize(("group", "fault"), [("http", "wire"), ("platform", None)])
def test_a_component_does_as_node_does(probe, group, fault):
    node = probe.replay(group, fault, native=True)["answer"]
    assert '"threw"' not in node
    assert json.loads(probe.replay(group, fault)["answer"]) == json.loads(node)


def test_top_level_code_runs_once_and_sees_the_trial(probe):
    first, second = map(json.loads, (turn["answer"] for turn in probe.replay(["loaded", "loaded"])["turns"]))
    assert (first["key"], first["date"]) == ("sk-made-up", "2026-01-01T00:00:00.000Z")
    assert second == first | {"turns": 2}
    assert json.loads(probe.replay("loaded")["answer"]) == first
    other = json.loads(probe.replay("loaded", seed=2)["answer"])
    assert other["random"] != first["random"] and other["id"] != first["id"]


def test_a_function_tool_is_answered_by_bulwark(probe):
    assert json.loads(probe.replay("callsTool")["answer"]) == {"told": "ada"}


def test_time_passes_for_an_agent_that_spins_or_hangs(probe):
    assert probe.replay("spins")["elapsed_ms"] == 5
    assert probe.replay("hangs", code=1)["outcome"] == "deadline"


@pytest.mark.parametrize(
    ("task", "cause", "source"),
    [
        ("throws", "RangeError: no luck; caused by Error: deeper", "new RangeError"),
        ("dropsRejection", "RangeError: no luck; caused by Error: deeper", "new RangeError"),
        ("throwsInTimer", "Error: from a timer", "from a timer"),
        ("exits", "Error: process.exit(3) was called", "process.exit"),
    ],
)
def test_a_crash_names_its_cause_and_line(probe, task, cause, source):
    [line] = [number for number, text in enumerate(probe.read("endings.ts").splitlines(), 1) if source in text]
    replay = probe.replay(task, code=1)
    assert (replay["outcome"], replay["cause"]) == ("crashed", f"{cause} (in endings.ts:{line})")


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("subprocess", "execSync of node:child_process is not available"),
        ("intl", "Intl is not available"),
        ("file", "package.json is outside the folder"),
    ],
)
def test_what_wasm_lacks_ends_the_run_even_if_it_is_caught(probe, what, message):
    assert message in probe.vary(task=f"swallows {what}").run("replay --seed 1", 2).stderr


def test_importing_or_probing_what_wasm_lacks_is_no_problem(probe):
    assert "endings.ts imports node:child_process" in probe.built.stderr
    assert probe.replay("swallows probe")["answer"] == '"went on"'


def failed_build(project, source, *, component="build/agent.wasm", dependencies=()):
    project.write(
        "bulwark.toml",
        f"""
        name = "broken"
        tasks = ["Go."]
        agent.component = "build/agent.wasm"
        builds = [{{ component = "{component}", from = "agent.ts" }}]
        rules = [{{ says = "Every run completes." }}]
        services.web.url = "https://web.example.com"
        endpoints.home = {{ service = "web", route = "GET /", effect = "read", reply.body = "" }}
        """,
    )
    project.write("agent.ts", source)
    for name, text in dependencies:
        (project.folder / "node_modules" / name).mkdir(parents=True)
        project.write(f"node_modules/{name}/index.js", text)
    stderr = project.run("build", 2, env=on_node("NEW_NODE")).stderr
    assert not (project.folder / component).exists()
    return stderr


@pytest.mark.parametrize(
    ("source", "error", "hint"),
    [
        ("export default (task => ;", 'agent.ts:1:25: Unexpected ";"', "correct that line"),
        ("export const other = 1;", "agent.ts exports no agent", "export default agent("),
        ('export { run } from "left-out";', 'agent.ts:1:21: cannot find "left-out"', "npm install left-out"),
    ],
)
def test_a_mistake_in_the_source(project, source, error, hint):
    stderr = failed_build(project, source)
    assert error in stderr and hint in stderr


@pytest.mark.parametrize(
    ("driver", "cause"),
    [('require("net").connect(5432);', "connect of node:net"), ('require("./fast.node");', "native addon fast.node")],
)
def test_a_dependency_that_cannot_run_in_wasm(project, driver, cause):
    dependencies = [("orm", 'require("driver");'), ("driver", driver)]
    stderr = failed_build(project, 'import "orm"; export const run = () => "";', dependencies=dependencies)
    assert "the dependency driver (through agent.ts > orm)" in stderr
    assert cause in stderr and "docs/concepts/native-agents.md" in stderr


def test_layers_are_for_other_languages(project):
    stderr = failed_build(project, "export default 1;", component="faults/mine.wasm")
    assert "cannot be written in TypeScript" in stderr and "Rust" in stderr and "Python" in stderr
