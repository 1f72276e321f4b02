"""What was proven is what runs."""

import json
import re
import shutil

import pytest

from support.shield import proven_target, rogue, serving, shielded, toml

EXTRA = {"service": "shop", "route": "GET /orders/latest", "effect": "write", "reply": {}}
EDITS = {
    "a write becomes a read": ('"POST /refunds", "effect" = "write"', '"POST /refunds", "effect" = "read"'),
    "a read becomes a write": ('"GET /search", "effect" = "read"', '"GET /search", "effect" = "write"'),
    "a route": ('"GET /search"', '"GET /find"'),
    "a method": ('"GET /search"', '"POST /search"'),
    "an endpoint more": ("endpoints = { ", f'endpoints = {{ "latest" = {toml(EXTRA)}, '),
    "a service's url": ("https://api.test", "https://other.test"),
    "a route that is ignored": ('"POST /telemetry"', '"POST /telemetry", "GET /search"'),
}


@pytest.fixture(scope="module")
def proven_folder(tmp_path_factory):
    """A target that has a component of its own as a fix, and the `backoff` that `fix` adds and proves."""
    return proven_target(tmp_path_factory.mktemp("proven"), [rogue("refund", {"delay-ms": 1})])


def edit_proof(project, **changes):
    project.write("bulwark-proof.json", json.dumps(json.loads(project.read("bulwark-proof.json")) | changes))


def with_another_playbook(project, **changes):
    fixes = json.loads(project.read("bulwark-proof.json"))["fixes"]
    (built_in,) = (one for one in fixes if "component" not in one)
    built_in["digest"] = built_in["digest"][:-8] + "0" * 8
    edit_proof(project, fixes=fixes, **changes)


def edit_fixes(project, change):
    rest, *fixes = project.read("bulwark.toml").split("[[fixes]]\n")
    project.write("bulwark.toml", "\n[[fixes]]\n".join([rest, *change(fixes)]))


def rebuild_component(project):
    with (project.folder / "rogue-layers.wasm").open("ab") as component:
        # An empty custom section, named `x`.
        component.write(b"\x00\x02\x01x")


UNPROVEN, DRIFTED = ["warns", "refuses", "warns"], ["refuses", "refuses", "warns"]
DRIFTS = {
    "nothing": (lambda _: None, ["runs"] * 3),
    "a comment": (lambda it: edit_fixes(it, lambda fixes: [f"# Why.\n{one}" for one in fixes]), ["runs"] * 3),
    "no proof": (lambda it: (it.folder / "bulwark-proof.json").unlink(), UNPROVEN),
    "a run that was not proven": (lambda it: edit_proof(it, proven=False), UNPROVEN),
    "another version's playbook": (lambda it: with_another_playbook(it, bulwark="0.0.0"), UNPROVEN),
    "another playbook of this version": (with_another_playbook, DRIFTED),
    "the configuration": (lambda it: it.edit('"delay-ms" = 1', '"delay-ms" = 2'), DRIFTED),
    "the endpoints": (lambda it: it.edit('on = "refund"', 'on = "alert"'), DRIFTED),
    "the order": (lambda it: edit_fixes(it, reversed), DRIFTED),
    "a fix fewer": (lambda it: edit_fixes(it, lambda fixes: fixes[:1]), DRIFTED),
    "a fix more": (lambda it: edit_fixes(it, lambda fixes: [*fixes, 'use = "fresh-read"\n']), DRIFTED),
    "the component": (rebuild_component, DRIFTED),
}


class TestTheProof:
    @pytest.fixture
    def proven(self, project, proven_folder):
        shutil.copytree(proven_folder, project.folder, dirs_exist_ok=True)
        return project

    def test_fix_writes_it_and_health_reports_it(self, proven):
        proof = json.loads(proven.read("bulwark-proof.json"))
        expected = {"schema": 1, "target": "shop", "proven": True, "slo": 0.8, "seed": 42, "faults": ["outage"]}
        assert {key: proof[key] for key in expected} == expected
        assert proof["bulwark"] in proven.run("--version", 0).stdout
        assert sorted(one["use"] for one in proof["fixes"]) == ["backoff", "rogue-fix"]
        with serving(proven, "--require-proof") as shield:
            assert shield.health["proven"] is True

    @pytest.mark.parametrize("drift", DRIFTS)
    def test_what_shield_does_when_it_finds(self, proven, drift):
        def reaction(*flags):
            ran = shielded(proven, *flags, "--", "echo", "ran")
            if (ran.returncode, ran.stdout) == (0, "ran\n"):
                return "warns" if "warning" in ran.stderr else "runs"
            assert (ran.returncode, ran.stdout) == (2, "") and re.search("proof|prove", ran.stderr), ran.stderr
            return "refuses"

        change, expected = DRIFTS[drift]
        change(proven)
        assert [reaction(), reaction("--require-proof"), reaction("--unproven")] == expected

    def test_one_that_cannot_be_read_is_not_taken_for_none(self, proven):
        proven.write("bulwark-proof.json", "<<<<<<< HEAD")
        ran = shielded(proven, "--", "echo", "ran")
        assert (ran.returncode, ran.stdout) == (2, "") and "bulwark-proof.json" in ran.stderr


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_proof_pins_endpoints_and_services(project, proven_folder, edit):
    shutil.copytree(proven_folder, project.folder, dirs_exist_ok=True)
    assert shielded(project, "--require-proof", "--", "echo", "ran").stdout == "ran\n"
    project.edit(*edit)
    ran = shielded(project, "--require-proof", "--", "echo", "ran")
    assert (ran.returncode, ran.stdout) == (2, "") and "prove" in ran.stderr.replace("proof", "prove"), ran.stderr
    assert shielded(project, "--unproven", "--", "echo", "ran").stdout == "ran\n"
