"""Each recipe in docs/guides/frameworks works as it is written, after the setup in that folder's index.

FRAMEWORKS_PYTHON is the interpreter of a virtual environment that has tests/requirements/frameworks.txt.
"""

import os
import re
from pathlib import Path

import pytest

from support.pages import DOCS, follow
from support.project import REPOSITORY, Project

pytestmark = pytest.mark.slow

EXAMPLES = REPOSITORY / "examples" / "frameworks"
INDEX = DOCS / "guides" / "frameworks" / "index.md"
RECIPES = sorted(set(INDEX.parent.glob("*.md")) - {INDEX})
MAIL_REQUEST = "POST api.resend.com /emails"
DELIVERED = "Resend delivered a mail to ada@navy.example."


def test_each_example_has_a_recipe_that_the_index_lists():
    examples = {agent.parent.name for agent in EXAMPLES.glob("*/agent.*")}
    listed = set(re.findall(r"^- \[.+\]\((.+)\.md\)$", INDEX.read_text(), re.MULTILINE))
    assert {recipe.stem for recipe in RECIPES} == examples == listed != set()


def test_the_examples_pin_the_versions_that_are_tested():
    tested = set((REPOSITORY / "tests" / "requirements" / "frameworks.txt").read_text().splitlines())
    pinned = {line for file in EXAMPLES.glob("*/requirements.txt") for line in file.read_text().splitlines()}
    assert pinned and pinned <= tested


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_the_recipe_as_written(recipe, tmp_path):
    log = tmp_path / "upstream.log"
    tools = [str(Path(os.environ[name]).parent) for name in ("FRAMEWORKS_PYTHON", "NEW_NODE")]
    variables = {
        "PATH": os.pathsep.join([*tools, os.environ["PATH"]]),
        # Other tests share the virtual environment, so pip may only find that it has the packages already.
        "PIP_NO_INDEX": "1",
        "STAND_INS_LOG": str(log),
        "TMPDIR": str(tmp_path),
    }
    _, recorded, shielded = follow([INDEX, recipe], variables)

    assert recorded.count(DELIVERED) == 1
    assert "✓ It replays with no real call, and its rules hold." in recorded
    assert shielded.count(DELIVERED) == 1
    assert "I have sent the reminder." in shielded
    # After a lost reply, shield sends the request again under the same key, and the service delivers nothing.
    repeats = recipe.read_text().count("LOST_REPLIES=1")
    assert shielded.count("sending the write again, with the same key") == repeats
    requests = log.read_text()
    assert requests.count(MAIL_REQUEST) == 2 + repeats, "only the recording and shield reached Resend"

    # The recipe's own trials had no way to the stand-ins. These have one, and the keys too, and must not use them.
    [folder] = tmp_path.glob(f"*/{recipe.stem}")
    project = Project(folder)
    project.run("check", 0, world=EXAMPLES / "world.py", env=variables)
    assert log.read_text() == requests
    assert project.processes() == []
