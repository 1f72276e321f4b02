"""The wheel, in a fresh environment that is not on PATH."""

import os
import re
import subprocess
import sys
import tarfile
import venv

import pytest

from support.project import REPOSITORY

pytestmark = pytest.mark.slow

BARE = {"PATH": os.defpath, "HOME": os.environ["HOME"]}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        ["maturin", "build", "--release", "--compatibility", "linux", "--out", folder], cwd=REPOSITORY, check=True
    )
    return folder


@pytest.fixture(scope="module")
def scripts(dist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", "pytest", *dist.glob("*.whl")], check=True)
    return folder / "bin"


def test_the_release_script_proves_refundbot_and_packs_a_program_that_completes(dist, tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "scripts" / "package.py", dist, "here"], env=BARE, check=True)
    with tarfile.open(dist / "bulwark-here.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    complete = """. completions/bulwark.bash; COMP_WORDS=(bulwark chaos --ga) COMP_CWORD=2
        _bulwark bulwark --ga chaos; echo "${COMPREPLY[@]}"; ./bulwark --version"""
    said = subprocess.check_output(["bash", "-c", complete], cwd=tmp_path / "bulwark-here", env=BARE, text=True)
    assert said.startswith("--game-day\nbulwark ")


def test_the_pytest_helper_fails_with_a_command_that_replays(scripts, project):
    project.write(
        "test_agent.py",
        """\
        def test_holds(assert_survives):
            assert assert_survives("payoutbot", faults="rates-down")["baseline"]["trials"] == 60

        def test_breaks(assert_survives):
            assert_survives("refundbot", faults=["timeout-after-commit"])

        def test_is_wrong(assert_survives):
            assert_survives("refundbot", faults=["rate-limt"])
        """,
    )
    ran = subprocess.run(
        [scripts / "pytest", "--bulwark-trials=60"], cwd=project.folder, env=BARE, capture_output=True, text=True
    )
    assert "2 failed, 1 passed" in ran.stdout, ran.stdout
    assert "BulwarkError" in ran.stdout and "did you mean `rate-limit`?" in ran.stdout
    (command,) = set(re.findall(r"replay +(bulwark replay .*)", ran.stdout))
    replay = subprocess.run(
        f"{scripts}/{command}", shell=True, cwd=project.folder, env=BARE, capture_output=True, text=True
    )
    assert replay.returncode == 1 and "At most one refund per order." in replay.stdout
    assert not (project.folder / ".bulwark").exists()
