"""Chromium and the terminal, on real runs of a model whose tokens are HTML, escape codes and rich markup."""

import json
import re

from playwright.sync_api import expect

from common.logs import printable
from common.submit import submit_rows
from rollstream.run_status import find_status
from tests.support.browser import start_dashboard, watched_page
from tests.support.models import make_tiny_model
from tests.support.monitoring import scrape, undocumented
from tests.support.waiting import wait_for

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"
HOSTILE = HTML + "\x1b]0;title\x07[blink]x[/]"
FUSSY = f"""
def fussy(completions, answer, **_):
    if answer[0] == "3":
        raise ValueError({HOSTILE!r})
    return [completion.count("<img") / 8 for completion in completions]
"""
POINTS = "document.querySelector('.plot')?.plot.data[0].length"


def test_a_run_from_before_its_start_to_its_learners_death(browser, pipeline, tmp_path):
    tokens = [*"0123456789=", *(f"{HOSTILE}{number}" for number in range(30))]
    (pipeline.folder / "fussy.py").write_text(FUSSY)
    pipeline.configure(
        run={"worker_timeout_s": 4},
        model={"name": str(make_tiny_model(tmp_path / "model", chat=False, alphabet=tokens))},
        data={"train": [], "submitted": True},
        rewards=[{"use": "fussy.py:fussy"}],
        learner={"steps": 100},
    )
    _, url = start_dashboard(pipeline, "config.yaml")

    def submit(numbers):
        rows = [("test", {"prompt": f"{number}=", "answer": str(number)}) for number in numbers]
        submit_rows(rows, pipeline.env["REDIS_URL"], "default", 300)

    with watched_page(browser, url) as page:
        expect(page.get_by_text("Waiting for the learner")).to_be_visible()
        assert scrape(url) == {}
        learner, _ = pipeline.learner(), pipeline.reward_worker()
        generators = [pipeline.generator(), pipeline.generator()]
        expect(page.locator(".generator .worker .tag")).to_have_text(["v0", "v0"])

        for step in (1, 2, 3):
            submit(range(4 * step - 4, 4 * step))
            page.wait_for_function(f"() => {POINTS} === {step}", polling=200)
        drawn = page.evaluate("() => document.querySelector('.plot').plot.data[1]")
        assert drawn == [line["reward"] for line in pipeline.metrics()]
        expect(page.locator(".generator .worker .tag")).to_have_text(["v3", "v3"])
        expect(page.locator(".ledger")).to_contain_text(
            "12 tasks issued = 12 trained + 0 dropped + 0 in flight"
        )
        expect(page.locator(".verdict")).to_contain_text("waits for prompts")
        check_prometheus(url, pipeline)
        check_zoom_and_added_charts(page)

        generators[0].kill()
        expect(page.locator(".generator .who")).to_have_text([re.compile(f"· {generators[1].popen.pid}$")])
        check_terminal(pipeline, generators[1].popen.pid)
        generators[1].kill()
        expect(page.locator("#notices")).to_contain_text("No live generator")
        assert "no live generator" in learner.stderr

        check_samples(page, pipeline.samples())
        page.get_by_role("link", name="Errors 1").click()
        page.locator("summary").click()
        expect(page.locator("details pre")).to_contain_text(re.compile("Traceback.*fussy.py.*<script>", re.S))
        assert page.locator("main img, main script").count() == 0

        learner.kill()
        page.get_by_role("link", name="Overview").click()
        expect(page.locator("#phase")).to_have_text("silent")
        expect(page.locator("#notices")).to_contain_text("it was killed")
        assert page.locator(".worker").count() == 0 and "so the learner waits" not in page.inner_text("main")
        assert pipeline.status()["phase"] == "running"
        assert json.loads(pipeline.start("status", "run", "--json").finish().stdout)["phase"] == "silent"


def check_prometheus(url, pipeline):
    found = scrape(url)
    assert undocumented(found, "Prometheus") == []
    assert found["rollstream_steps_total"][0].value == 3
    assert found["rollstream_generators_wanted"][0].value in (1, 2)
    assert {s.labels["role"]: s.value for s in found["rollstream_workers"]} == {"generator": 2, "reward": 1}
    tokens = sum(sample.value for sample in found["rollstream_worker_tokens_total"])
    assert tokens == pipeline.metrics()[-1]["num_tokens"]
    assert found["rollstream_worker_scoring_seconds_total"][0].value > 0
    assert {s.labels["metric"]: s.value for s in found["rollstream_metric"]} == pipeline.metrics()[-1]


def check_zoom_and_added_charts(page):
    page.locator("#add-metric").select_option("num_tokens")
    expect(page.locator("figure h3").last).to_have_text("num_tokens")
    chart = page.locator(".u-over").first
    chart.hover()
    box = chart.bounding_box()
    page.mouse.move(box["x"] + 0.75 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.95 * box["width"], box["y"] + 20, steps=3)
    page.mouse.up()
    expect(page.locator("#unzoom")).to_have_text("Steps 2 to 3: show all")
    assert page.evaluate(f"() => {POINTS}") == 2
    page.locator("#unzoom").click()
    page.wait_for_function(f"() => {POINTS} === 3", polling=200)


def check_samples(page, samples):
    page.get_by_role("link", name="Samples").click()
    rows, cards = page.locator("#groups a"), page.locator(".completion")
    expect(rows).to_have_count(12)
    rows.nth(5).click()
    group = samples[-6]
    assert group["total_rewards"] == group["rewards"]["fussy"]
    expect(page.locator(".message .text")).to_have_text([group["prompt"], group["answer"]])
    ranked = sorted(zip(group["advantages"], group["completions"], strict=True), key=lambda pair: -pair[0])
    shown = cards.locator(".text").all_text_contents()
    assert shown == [printable(text) or "(empty)" for _, text in ranked] and HTML in shown[0]
    assert cards.first.locator(".scores").text_content().startswith(f"+{ranked[0][0]:.2f}fussy ")
    page.keyboard.press("j")
    expect(page.locator(".message .text").first).to_have_text(samples[-7]["prompt"])

    page.get_by_label("To step").fill("1")
    expect(rows).to_have_count(4)
    page.get_by_label("At least").fill("0")
    expect(rows).to_have_count(3)  # one group is unscored
    page.get_by_label("Text").fill("ALERT(1)>")
    expect(page.locator("mark").first).to_have_text("alert(1)>")
    assert page.locator("main img, main script").count() == 0
    page.get_by_label("Text").fill("no such text")
    expect(page.get_by_text("No group matches")).to_be_visible()


def check_terminal(pipeline, generator_pid):
    pipeline.env |= {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "400"}
    text = pipeline.start("status", "run").finish().stdout
    assert "\x1b[1m" in text and "\x1b]" not in text and "\x07" not in text and "\x1b[5m" not in text
    for part in (text.partition("Learning")[0], text.partition("A group of step")[2]):
        assert printable(HOSTILE) in part  # in a reward's error, and in a completion
    # The copy in Redis is written after the folder's, so it may still list the dead generator.
    wait_for(lambda: len(find_status(None, [], pipeline.env["REDIS_URL"], None)[0]["workers"]) == 2)
    status = json.loads(pipeline.start("status", "--json").finish().stdout)  # from Redis
    assert (status["step"], status["ledger"]["trained"]) == (3, 12)
    [generator] = [worker for worker in status["workers"] if worker["role"] == "generator"]
    assert (generator["pid"], generator["version"]) == (generator_pid, 3) and generator["host"]


def test_a_failed_run_shows_its_error_and_a_dashboard_that_has_gone_says_so(browser, pipeline):
    pipeline.configure(rewards=[{"use": "rewards.py:broken"}], run={"max_failures": 2})
    pipeline.reward_worker(), pipeline.generator()
    pipeline.learner().finish(1)
    dashboard, url = start_dashboard(pipeline, "run")
    with watched_page(browser, url, viewport={"width": 390, "height": 800}) as page:
        expect(page.locator("#phase")).to_have_text("failed")
        expect(page.locator("#notices")).to_contain_text("ValueError: this reward is broken")
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390
        assert scrape(url)["rollstream_generators_wanted"][0].value == 0
        dashboard.kill()
        expect(page.locator("#offline")).to_contain_text(f"rollstream dashboard {pipeline.run_dir}")


def test_an_open_page_learns_that_the_model_or_a_worker_could_not_load(browser, pipeline):
    (pipeline.folder / "broken.py").write_text("import no_such_module")
    pipeline.configure(rewards=[{"use": "broken.py:reward"}], run={"worker_timeout_s": 1})
    _, url = start_dashboard(pipeline, "config.yaml")
    with watched_page(browser, url) as page:
        expect(page.locator("#phase")).to_have_text("starting")
        pipeline.learner("model.name=./absent").finish(2)
        expect(page.locator("#phase")).to_have_text("failed")
        expect(page.locator("#notices")).to_contain_text("absent")
        expect(page.locator("#tiles")).to_contain_text("Failed")

        pipeline.reward_worker()
        pipeline.learner().finish(2)
        expect(page.locator("#notices")).to_contain_text("no_such_module")
        page.locator("#to-errors").click()
        expect(page.locator("#view-errors")).to_contain_text("1 reward worker ended with an error")
