"""The fixture that every folder shares. README.md, beside this file, says how to run the tests."""

import pytest

from support.project import Project


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my agent é"
    folder.mkdir()
    yield Project(folder)
    assert Project(folder).processes() == []
