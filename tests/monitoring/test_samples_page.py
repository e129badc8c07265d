"""The samples in Chromium, on run folders that the tests write."""

import json
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from common.config import Config, dump_config
from common.images.pictures import preview
from common.messages import Scores
from learner.algorithms.shaping import shape
from rollstream.dashboard.samples import Filter, one_group
from tests.support.browser import watched_page
from tests.support.groups import scored, task
from tests.support.images import png
from tests.support.monitoring import append_lines, write_status

HTML = "<img src=x onerror=alert(1)>"
FILLER = "a line\n" * 300
WIDTHS = [{"width": 1300, "height": 700}, {"width": 390, "height": 700}]


def group(step, **changes):
    """Only every tenth step has a right answer, and only every fourth a neat one."""
    right, neat = float(step % 10 == 0), float(step % 4 == 0)
    return {
        **{"step": step, "task_id": f"t/{step}", "prompt": f"question {step}", "answer": None},
        **{"completions": ["one", "two"], "lengths": [1, 1], "versions": [[0], [0]]},
        **{"finish_reasons": ["stop", "stop"], "advantages": [1, -1]},
        **{"rewards": {"right": [right, 0], "neat": [neat, 0]}, "total_rewards": [2 * right + neat, 0]},
    } | changes


def write_groups(folder, groups):
    append_lines(folder / "samples.jsonl", groups)
    metrics = {"rewards/right/missing_ratio": 0, "rewards/neat/missing_ratio": 0}
    write_status(folder, step=groups[-1]["step"], metrics=metrics)


def expect_open(page, step):
    """The group is shown, and its row is marked and in sight."""
    expect(page.locator(".message .text")).to_have_text(f"question {step}")
    expect(page.locator("#groups [aria-current] .snippet")).to_have_text(f"question {step}")
    expect(page.locator("#groups [aria-current]")).to_be_in_viewport(ratio=0.9)


def expect_rows(page, steps):
    expect(page.locator("#groups .snippet")).to_have_text([f"question {step}" for step in steps])


def test_images_are_shown_beside_the_prompt_and_the_episode(browser, url, tmp_path):
    shown = preview(png(1, 900, 300)) | {"tokens": 64}
    elsewhere = shown | {"thumbnail": "https://example.invalid/a.png"}
    episode = {"observation": "<image>", "ending": "done", "error": "", "turns": []}
    write_groups(
        tmp_path, [group(1, images=[shown, elsewhere], episodes=[episode | {"images": [shown]}, episode])]
    )
    with watched_page(browser, f"{url}#samples") as page:
        expect(page.locator(".prompt figcaption")).to_have_text(["900 × 300 · 64 tokens"])
        for place in (".prompt img", ".completion img"):
            expect(page.locator(place)).to_have_js_property("naturalWidth", 448)


def test_the_filter_and_the_group_survive_a_reload_going_back_and_a_link(browser, url, tmp_path):
    write_groups(tmp_path, [group(step) for step in range(1, 41)])
    with watched_page(browser, f"{url}#samples") as page:
        page.get_by_label("At least").fill("3")
        expect_rows(page, [40, 20])  # by the total reward
        page.get_by_label("Score", exact=True).select_option("rewards/neat")
        expect_rows(page, [])
        page.get_by_label("At least").fill("1")
        page.get_by_label("To step").fill("13")
        expect_rows(page, [12, 8, 4])
        page.get_by_role("link", name="question 8").click()
        assert page.url == f"{url}#samples/8/t%2F8?last=13&score=rewards/neat&at_least=1"

        def expect_view(page):
            expect_rows(page, [12, 8, 4])
            expect_open(page, 8)
            expect(page.get_by_label("Score", exact=True)).to_have_value("rewards/neat")
            expect(page.get_by_label("At least")).to_have_value("1")

        with watched_page(browser, page.url) as elsewhere:
            expect_view(elsewhere)
        page.reload()
        expect_view(page)
        page.goto("about:blank")
        page.go_back()
        expect_view(page)
        page.get_by_role("button", name="Clear").click()
        expect_rows(page, range(40, 0, -1))
        page.go_back()
        expect_view(page)


def test_a_linked_group_is_in_the_list_and_the_keys_pass_both_its_ends(browser, url, tmp_path):
    write_groups(tmp_path, [group(step) for step in range(1, 3001)])
    with watched_page(browser, f"{url}#samples/100/t%2F100") as page:
        expect_open(page, 100)
        expect_rows(page, range(140, 60, -1))
        page.get_by_role("button", name="Show older groups").click()
        page.reload()
        expect_rows(page, range(140, 20, -1))
        page.get_by_role("link", name="question 140").click()
        page.keyboard.type("kk")
        expect_open(page, 142)
        page.get_by_role("button", name="Show the newest groups").click()
        expect_open(page, 3000)
        write_groups(tmp_path, [group(3001)])
        expect_open(page, 3001)
        page.keyboard.type("j" * 45)
        expect_open(page, 2956)
        page.goto(f"{url}#samples/7/t%2F7?at_least=3&last=40")
        expect_rows(page, [40, 20, 7])  # the linked one too, though it does not pass


@pytest.mark.parametrize("viewport", WIDTHS, ids=["wide", "narrow"])
def test_whatever_a_group_shows_is_found_and_scrolled_to(browser, url, tmp_path, viewport):
    def episode(observation):
        turns = [{"reply": FILLER, "observation": observation, "reward": 0}] * 2
        return {"observation": "", "turns": turns, "ending": "done", "error": ""}

    hidden = {
        "in a completion": {"completions": [FILLER, f"{FILLER}in a completion"]},
        "in an observation": {"episodes": [episode("none"), episode(f"{FILLER}in an observation")]},
        "in an extra": {"extras": {"judge": [FILLER, f"{FILLER}in an extra"]}},
        "in a reference": {"reference": f"{FILLER}in a reference"},
        f"{HTML}\\x1b": {"prompt": f"{FILLER}{HTML}\x1b"},
    }
    write_groups(tmp_path, [group(step, **more) for step, more in enumerate([*hidden.values(), {}], 1)])
    with watched_page(browser, f"{url}#samples", viewport=viewport) as page:
        for text in hidden:
            page.get_by_label("Text").fill(text.upper())
            expect(page.locator("mark").first).to_have_text(text)
            expect(page.locator("mark").first).to_be_in_viewport(ratio=0.9)
            expect(page.locator("#groups a")).to_have_count(1)
        page.goto(f"{url}#samples/3/t%2F3")
        expect(page.locator(".extra")).to_have_count(2)
        assert page.locator(".extra").first.bounding_box()["height"] < 200
        assert page.evaluate("() => document.documentElement.scrollWidth") == viewport["width"]


def test_a_bad_address_says_what_is_wrong_with_it(browser, url, tmp_path):
    write_groups(tmp_path, [group(1)])
    with watched_page(browser, url) as page:
        for address, said in {
            "samples/abc/1": "This address names no group",
            "samples/1/%E0%": "This group is no longer kept",
            f"samples?score={quote(HTML)}&at_least=0&rows=-1": "No group matches",
            "samples/": "question 1",
        }.items():
            page.goto(f"{url}#{address}")
            expect(page.locator("#group")).to_contain_text(said)
            expect(page.locator("#phase")).to_have_text("running")
        assert page.locator("main img").count() == 0
    with browser.new_page() as page:  # its console reports the refusal
        page.goto(f"{url}#samples?first=x")
        expect(page.locator("#refusal")).to_contain_text("first: Input should be a valid integer")
        expect(page.locator("#phase")).to_have_text("running")
        page.get_by_role("button", name="Clear").click()
        expect_open(page, 1)
        expect(page.locator("#refusal")).to_be_empty()


def test_a_group_without_totals_gets_the_learners_unless_the_rewards_have_changed(tmp_path):
    gated = {"use": "finished", "weight": 0.5, "gate": {"reward": "math", "at_least": 1}}
    rewards = [{"use": "math", "weight": 2}, gated, {"use": "length", "weight": 0}]
    config = Config.model_validate({"model": {"name": "m"}, "data": {"train": "t.jsonl"}, "rewards": rewards})
    (tmp_path / "config.yaml").write_text(dump_config(config))
    scores = {"math": [1, 0, 0, 1, None], "finished": [1, 1, -1, None, 1], "length": [9] * 5}
    for step in (1, 2):
        old = group(step, rewards=scores, completions=[""] * 5, advantages=[0] * 5)
        append_lines(tmp_path / "samples.jsonl", [{k: v for k, v in old.items() if k != "total_rewards"}])
    (tmp_path / "changes.jsonl").write_text(json.dumps({"step": 1, "key": "rewards"}) + "\n")
    by_learner = shape(
        scored(task(1, group_size=5)).model_copy(update={"scores": Scores(rewards=scores)}), config
    )
    assert by_learner.raw_total[:4].tolist() == [2.5, 0, -0.5, 2] and by_learner.raw_total[4].isnan()
    assert one_group(tmp_path, 2, "t/2", Filter())["total_rewards"] == [2.5, 0, -0.5, 2, None]
    assert one_group(tmp_path, 1, "t/1", Filter())["total_rewards"] == [None] * 5
