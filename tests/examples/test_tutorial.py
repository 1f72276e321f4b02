import json
import re

import pytest

from support.pages import DOCS, follow
from support.project import Project

pytestmark = [pytest.mark.slow, pytest.mark.realtime]


def keys(timeline):
    return "".join(re.findall(r"\(key (\w)\)", timeline))


def test_the_tutorial_as_written(tmp_path):
    # This folder is also TMPDIR, and virtual time needs one with no space in its path.
    project = Project(tmp_path)
    log = project.folder / "upstream.log"
    variables = {"TMPDIR": str(project.folder), "STAND_INS_LOG": str(log)}
    printed = follow([DOCS / "getting-started" / "tutorial.md"], variables)

    timelines = [output for output in printed if "Replay of" in output]
    assert [(keys(text), "FAILED" in text) for text in timelines] == [("AAAB", True), ("AA", False), ("AAAB", True)]
    assert log.read_text().count("api.stripe.com") == 2, "only the recording reached Stripe"
    result = json.loads(next(project.folder.glob("*/refund-agent/.bulwark/runs/*-fix-*/result.json")).read_text())
    faults = result["proof"]["faults"]
    assert result["proven"] and len(faults) == 17
    assert all(fault["passed"] == fault["fired"] >= 368 for fault in faults)
    assert not re.search("made-up-|grace.hopper|Hopper", project.on_disk())
