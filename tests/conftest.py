"""End-to-end tests on real frameworks and a real model. `.ci/run` installs those, and puts `bulwark` on PATH."""

import pytest
from harness import Project


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my agent é"
    folder.mkdir()
    yield Project(folder)
    assert Project(folder).processes() == []
