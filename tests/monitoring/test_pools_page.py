"""The curriculum on the overview, in Chromium."""

from playwright.sync_api import expect

from tests.support.browser import watched_page
from tests.support.monitoring import append_lines, write_status


def test_the_pools_show_while_a_run_has_a_curriculum(browser, url, tmp_path):
    values = {"new": 9000, "active": 200, "easy": 800, "hard": 0, "passes": 0.1, "signal_ratio": 0.625}
    line = {f"curriculum/{name}": value for name, value in (values | {"reward": 0.85}).items()}
    append_lines(tmp_path / "metrics.jsonl", [{"step": 1, "reward": 0.4, **line}])
    write_status(tmp_path)
    with watched_page(browser, url) as page:
        expect(page.locator("#pools")).to_contain_text("Pass 1 over the data. In the last step, 63% of")
        expect(page.locator("#pools .ledger span")).to_contain_text(
            ["9,000 new", "200 active", "800 easy", "0 hard"]
        )
        expect(page.locator("#pools .bar i")).to_have_count(3)
        expect(page.locator(".tile").nth(1)).to_contain_text("Reward of all rows0.85")
        expect(page.locator("figure h3")).to_contain_text(["Pools", "Where the sampling goes"])

        append_lines(tmp_path / "metrics.jsonl", [{"step": 2, "reward": 0.8}])
        write_status(tmp_path)
        expect(page.locator("#pools")).to_be_hidden()
