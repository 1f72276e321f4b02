"""Every template of `init`, through `build` and `chaos` in an empty folder."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.slow

TWICE = "Never send a message twice."
CRASH = "The agent does not crash."
# One folder for all, so that the SDK's dependencies are compiled once.
CARGO = {"CARGO_TARGET_DIR": os.environ["CARGO_TARGET_DIR"] + "-templates"} if "CARGO_TARGET_DIR" in os.environ else {}


def start(project, flags):
    project.run(f"init {flags}", 0)
    project.run("build", 0, env=CARGO)


def broken(scorecard):
    assert scorecard["baseline"]["passed"] == scorecard["baseline"]["goal_met"] == scorecard["baseline"]["trials"]
    return {fault["name"]: [rule["rule"] for rule in fault["rules_broken"]] for fault in scorecard["faults"]}


@pytest.mark.parametrize(
    ("lang", "source", "sdk_retries"),
    [("rust", "agent/src/lib.rs", False), ("typescript", "agent.ts", True), ("python", "agent.py", True)],
)
def test_a_component(project, lang, source, sdk_retries):
    start(project, f"--lang {lang}")
    scorecard = project.json("chaos --trials 10", 1)
    assert scorecard["hermetic"]
    assert broken(scorecard) == {"slow-ack": [TWICE], "rate-limit": [] if sdk_retries else [CRASH]}
    assert project.json("replay --seed 1", 0)["answer"] == "Sent m_1."
    assert project.json("fix --trials 10 --slo 0.8", 0)["proven"]
    assert project.json("doctor", 0)["ok"]

    if lang == "typescript":
        subprocess.run(["npm", "run", "check"], cwd=project.folder, check=True)

    # What a build leaves behind is ignored, and a project is whole without it.
    subprocess.run(["git", "init", "--quiet"], cwd=project.folder, check=True)
    kept = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=project.folder, text=True)
    assert ".wasm" not in kept and "node_modules" not in kept and "/dist/" not in kept

    project.write(source, project.read(source) + "\n")
    assert f"is stale: {source} has changed" in project.run("chaos", 2).stderr
    (project.folder / source).unlink()
    assert f"is stale: {source} is gone" in project.run("chaos", 2).stderr


def test_a_native_agent(project):
    start(project, "--lang native")
    scorecard = project.json("chaos --trials 2", 1)
    assert scorecard["hermetic"] and "native" in scorecard
    assert broken(scorecard) == {"slow-ack": [TWICE], "rate-limit": [CRASH]}


@pytest.mark.parametrize("lang", ["", "--lang rust", "--lang python"])
def test_a_pack(project, lang):
    start(project, f"--kind pack {lang}")
    (own,) = [fault for fault in project.json("faults", 0)["faults"] if fault["source"].startswith("faults/")]
    (score,) = project.json(f"chaos --trials 8 --fault {own['name']}", 1)["faults"]
    assert score["fired"] > 0 and score["passed"] == score["trials"] - score["fired"]


@pytest.mark.parametrize(
    ("lang", "fault"), [("", "rate-limit"), ("--lang rust", "slow-ack"), ("--lang python", "slow-ack")]
)
def test_a_playbook(project, lang, fault):
    start(project, f"--kind playbook {lang}")
    assert broken(project.json(f"chaos --trials 1 --fault {fault}", 1))[fault]
    (offered,) = project.json("faults", 0)["candidates"]
    if lang:
        fix = f"use = '{offered['name']}'\ncomponent = 'playbooks/playbook.wasm'\non = 'write'"
    else:
        fix = project.read("playbooks/playbook.toml").partition("first = true")[2]
    project.write("bulwark.toml", project.read("bulwark.toml") + f"\n[[fixes]]\n{fix}\n")
    assert broken(project.json(f"chaos --trials 1 --fault {fault}", 0)) == {fault: []}


def test_a_crate_that_cannot_run_in_wasm_is_named(project):
    project.run("init --lang rust", 0)
    manifest = project.read("agent/Cargo.toml")
    project.write("agent/Cargo.toml", manifest.replace("[dependencies]", '[dependencies]\nsocket2 = "0.6"'))
    said = project.run("build", 2, env=CARGO).stderr
    assert "the dependency `socket2` does not build for Wasm" in said and "natively" in said

    project.write("agent/Cargo.toml", manifest)
    project.write("agent/src/lib.rs", "fn broken(")
    said = project.run("build", 2, env=CARGO).stderr
    assert "src/lib.rs:1" in said and "dependency" not in said
