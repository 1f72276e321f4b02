"""The page of an audit of contracts."""

import pytest
from playwright.sync_api import expect

from support.browser import assert_accessible, assert_fits, definition
from support.contracts import audit, example
from support.dashboard import serving

pytestmark = pytest.mark.slow


def test_the_dashboard_shows_findings_with_their_tests_and_what_is_unconfirmed(page, project):
    report = audit(example(project.folder), "--trials 100", 1)
    with serving(project.folder) as dashboard:
        page.goto(f"{dashboard.url}#/runs/{dashboard.get('runs')['runs'][0]['id']}")
        expect(page.locator(".finding")).to_have_count(2)
        expect(definition(page, "Calls").first).to_contain_text("Depositor.")
        expect(page.get_by_text(report["findings"][0]["replay"]).first).to_be_visible()
        page.get_by_text("BulwarkReplay.t.sol").first.click()
        expect(page.locator(".finding pre", has_text="contract BulwarkReplay")).to_be_visible()
        expect(page.get_by_role("row", name="check_onlyTheOwnerGivesAwayTheVault")).to_contain_text("Verified")
        expect(page.get_by_role("row", name="reentrancy-eth")).to_contain_text("High")
        assert_fits(page)
        assert_accessible(page)
