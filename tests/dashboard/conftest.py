"""Chromium, and a dashboard that tests share. Chromium is `chromium` on PATH, or the program that CHROMIUM names."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.browser import WIDE
from support.dashboard import DOUBLE_REFUND, PATIENCE_SECONDS, copy_bench, serving
from support.project import REPOSITORY, Project

expect.set_options(timeout=PATIENCE_SECONDS * 1000 / 5)


# Playwright runs an event loop in this thread, so it must stop before another folder's tests start theirs.
@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, or if anything breaks the content security policy."""
    with browser.new_context(viewport=WIDE, reduced_motion="reduce") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(PATIENCE_SECONDS * 1000 / 5)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda said: errors.append(said.text) if said.type == "error" else None)
        yield page
        assert [error for error in errors if not error.startswith("Failed to load resource")] == []


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    copy_bench(folder / "bench")
    shutil.copytree(REPOSITORY / "targets" / "refundbot", folder, dirs_exist_ok=True)
    return Project(folder)


@pytest.fixture(scope="module")
def dashboard(home):
    with serving(home.folder, "--target . --target bench") as served:
        yield served


@pytest.fixture(scope="module")
def fixed(dashboard):
    faults = [DOUBLE_REFUND, "prompt-injection"]
    return dashboard.finish(target="refundbot", command="fix", faults=faults, trials=40, seed=7, slo=0.9)
