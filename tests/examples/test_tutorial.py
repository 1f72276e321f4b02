import json
import os
import re
import subprocess

import pytest

from support.project import REPOSITORY, Project

pytestmark = [pytest.mark.slow, pytest.mark.realtime]


def keys(timeline):
    return "".join(re.findall(r"\(key (\w)\)", timeline))


def test_the_tutorial_as_written(tmp_path):
    """Runs its shell blocks in one shell. Each line of a text block must be in what the block before it printed."""
    # This folder is also TMPDIR, and virtual time needs one with no space in its path.
    project = Project(tmp_path)
    page = (REPOSITORY / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"```(sh|text)\n(.*?)```", page, re.DOTALL)
    script = "".join(f"{code}echo '<end of block>'\n" for kind, code in blocks if kind == "sh")
    log = project.folder / "upstream.log"
    variables = os.environ | {"TMPDIR": str(project.folder), "STAND_INS_LOG": str(log)}
    ran = subprocess.run(
        ["bash", "-c", script],
        cwd=REPOSITORY,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    outputs, printed = iter(ran.stdout.split("<end of block>")), []
    for kind, block in blocks:
        if kind == "sh":
            printed.append(next(outputs))
            continue
        for line in block.splitlines():
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("…"))
            assert re.search(pattern, " ".join(printed[-1].split())), f"{line}\n{printed[-1]}"

    timelines = [output for output in printed if "Replay of" in output]
    assert [(keys(text), "FAILED" in text) for text in timelines] == [("AAAB", True), ("AA", False), ("AAAB", True)]
    assert log.read_text().count("api.stripe.com") == 2, "only the recording reached Stripe"
    result = json.loads(next(project.folder.glob("*/refund-agent/.bulwark/runs/*-fix-*/result.json")).read_text())
    faults = result["proof"]["faults"]
    assert result["proven"] and len(faults) == 17
    assert all(fault["passed"] == fault["fired"] >= 368 for fault in faults)
    assert not re.search("made-up-|grace.hopper|Hopper", project.on_disk())
