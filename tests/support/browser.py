"""Finds things on the dashboard's page in Chromium, and checks how the page looks."""

import re

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

PHONE, WIDE = {"width": 390, "height": 800}, {"width": 1280, "height": 900}
# How often a list asks the server again.
POLL_MS = 3000


def lane(page, fault, stage):
    return page.locator(f'[data-fault="{fault}"] [data-stage="{stage}"]')


def heading(page, name):
    return page.get_by_role("heading", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def figure(page, name):
    return page.locator(".figure", has=page.get_by_text(name, exact=True)).locator(".value")


def definition(page, term):
    """Finds what a list of definitions says of a term."""
    return page.locator(f'dt:text-is("{term}") ~ dd')


def run_in(page):
    """Waits for a run's page, and returns the run's id."""
    page.wait_for_url(re.compile(r"#/runs/."))
    return page.url.split("#/runs/")[1]


def copied_by(control):
    """Presses a button, and returns what is then on the clipboard."""
    control.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    control.click()
    return control.page.evaluate("navigator.clipboard.readText()")


def skip_to_next_poll(page):
    """Makes a list ask the server now. Call `page.clock.install()` before the page is opened."""
    page.clock.fast_forward(POLL_MS)


def assert_fits(page):
    """Asserts that the page needs no sideways scrolling on a phone, and that no missing value shows as text."""
    size = page.viewport_size
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], page.url
    page.set_viewport_size(size)
    expect(page.locator("main")).not_to_contain_text(re.compile(r"undefined|NaN|\[object "))


def assert_accessible(page):
    """Runs axe on a wide light page and on a dark phone, which takes about a second."""
    for scheme, viewport in (("light", WIDE), ("dark", PHONE)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(viewport)
        violations = Axe().run(page).response["violations"]
        grave = [found for found in violations if found["impact"] in ("serious", "critical")]
        assert [(found["id"], found["nodes"][0]["html"]) for found in grave] == [], page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], page.url
