"""Taking a proof's patch and documents out of the dashboard."""

import shlex
import subprocess

import pytest
from playwright.sync_api import expect

from support.browser import assert_fits, button, copied_by, link
from support.dashboard import DOUBLE_REFUND, copy_bench, latest_report, serving
from support.git_checkout import git


def prove(served):
    run = served.finish(target="bench", command="fix", trials=5, slo=0.5)
    assert run["headline"]["verdict"] == "proven"
    return run


def downloaded(page):
    """Presses Download, and returns the file's name and bytes."""
    with page.expect_download() as download:
        button(page, "Download").click()
    return download.value.suggested_filename, download.value.path().read_bytes()


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
def test_the_patch_applies_when_downloaded_copied_or_applied_by_its_command(page, project, line_end):
    copy_bench(project.folder)
    manifest = project.folder / "bulwark.toml"
    original = manifest.read_bytes().replace(b"\n", line_end)
    manifest.write_bytes(original)
    git(project.folder, "init", "--quiet")
    with serving(project.folder) as served:
        page.goto(f"{served.url}/#/runs/{prove(served)['id']}")
        link(page, "See the patch").click()
        name, saved = downloaded(page)
        copied = copied_by(button(page, "Copy the file"))
        command = copied_by(button(page, "Copy"))
        expect(page.locator(".command code")).to_have_text(command)
        assert_fits(page)

    assert name == "fix.patch"
    for patch in (saved, copied.encode()):
        subprocess.run(["git", "apply"], input=patch, cwd=project.folder, check=True)
        assert b"[[fixes]]" + line_end in manifest.read_bytes()
        subprocess.run(["git", "apply", "--reverse"], input=patch, cwd=project.folder, check=True)
        assert manifest.read_bytes() == original
    subprocess.run(command, shell=True, cwd=project.folder, check=True)
    assert project.json("check", 0)["tests"][0]["passed"]


def test_the_command_applies_the_patch_of_a_target_in_a_subfolder(page, project):
    copy_bench(project.folder / "my bench")
    git(project.folder, "init", "--quiet")
    with serving(project.folder, "--target 'my bench'") as served:
        page.goto(f"{served.url}/#/runs/{prove(served)['id']}")
        next_step = page.locator(".next .command code").first.inner_text()
        link(page, "See the patch").click()
        expect(page.locator("h1")).to_have_text("fix.patch")
        expect(page.locator(".command code")).to_have_text(next_step)
    subprocess.run(next_step, shell=True, cwd=project.folder, check=True)
    assert "[[fixes]]" in project.read("my bench/bulwark.toml")


def test_the_pull_request_s_body_and_a_postmortem_can_be_taken_from_the_report(page, project):
    copy_bench(project.folder)
    project.run("fix --trials 5 --slo 0.5", 0)
    [folder] = project.folder.glob(".bulwark/runs/*")
    page.goto(latest_report(project))
    for path, program in (("pull-request.md", "gh"), (f"postmortems/{DOUBLE_REFUND}.md", "bulwark")):
        link(page, path).click()
        stored = (folder / path).read_bytes()
        assert downloaded(page) == ((folder / path).name, stored)
        assert copied_by(button(page, "Copy the file")).encode() == stored
        words = shlex.split(page.locator("main > .command code").inner_text())
        assert (words[0], (project.folder / words[-1]).read_bytes()) == (program, stored)
        assert_fits(page)
        page.go_back()
