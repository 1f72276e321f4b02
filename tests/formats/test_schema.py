"""The published JSON Schemas, in a real validator."""

import json
import re
import subprocess
import tomllib

import jsonschema
import pytest

from support.project import REPOSITORY


def validator(name):
    schema = json.loads((REPOSITORY / "docs" / "schema" / f"{name}.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def tracked(*patterns):
    return subprocess.check_output(["git", "ls-files", *patterns], cwd=REPOSITORY, text=True).split()


@pytest.mark.parametrize("file", tracked("*/bulwark.toml", "faults/packs/*.toml", "host/cli/templates/toml-*"))
def test_our_own_files_are_valid(file):
    validator("manifest" if file.endswith("/bulwark.toml") else "pack").validate(
        tomllib.loads((REPOSITORY / file).read_text())
    )


def test_the_faults_in_the_manual_are_valid():
    blocks = [
        re.findall(r"```toml\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL) for page in tracked("docs/*.md")
    ]
    faults = [
        fault
        for page in blocks
        for block in page
        if "[[faults]]\n" in block
        for fault in tomllib.loads(block)["faults"]
    ]
    assert len(faults) > 3
    validator("pack").validate({"faults": faults})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("schema = 1", "schema = 2"),
        ("goal =", "gaol ="),
        ('effect = "write"', 'effect = "send"'),
        ("times = 1", "tims = 1"),
        ("times = 1", 'times = "1"'),
        ('do = "delay"', 'do = "dlay"'),
        ("ms = 3000", "seconds = 3"),
        ("ms = 3000", 'ms = "long"'),
        ("ms = 3000", "ms = { any_of = [1, 2] }"),
        ("status = 201", "code = 201"),
    ],
)
def test_what_bulwark_refuses_the_schema_refuses(project, old, new):
    project.run("init --lang native", 0)
    validator("manifest").validate(tomllib.loads(project.read("bulwark.toml")))
    project.edit(f"\n{old}" if old.startswith("schema") else old, f"\n{new}" if old.startswith("schema") else new)
    project.run("build", 2)
    assert not validator("manifest").is_valid(tomllib.loads(project.read("bulwark.toml")))
