"""The overview and the errors in Chromium, on run folders that the tests write."""

import contextlib
import re
import traceback
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from rollstream.dashboard.tracebacks import headline
from rollstream.status import print_status
from tests.support.browser import own_dashboard, watched_page
from tests.support.monitoring import append_lines, write_status

HTML = "<img src=x onerror=alert(1)>"
BACKGROUND_TAB = """
Object.defineProperty(document, "hidden", { value: true });
window.setTimeout = () => {};  // a browser may hold back its timers for a minute
"""


def evaluation(name, reward, passed, step, versions=None):
    oldest, newest = versions or (step, step)
    values = {"step": step, "version_min": oldest, "version_max": newest, "reward": reward, "pass@1": passed}
    values |= {"reward/low": reward - 1, "reward/high": reward + 1, "failed_prompts": 0}
    return {f"eval/{name}/{key}": value for key, value in values.items()}


def write_steps(folder, steps, more=None, **status):
    """`more` has further metrics by step."""
    lengths = {"completions/mean_length": 5, "completions/max_length": 9}
    lines = [{"step": step, "reward": step / 2, "epoch": step, **lengths} for step in steps]
    append_lines(folder / "metrics.jsonl", [line | (more or {}).get(line["step"], {}) for line in lines])
    write_status(folder, **status)


def terminal(folder, capsys):
    (folder / "run.json").touch()
    print_status(folder, [], None, None, as_json=False)
    return capsys.readouterr().out


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def legend(page, title):
    return chart(page, title).locator(".u-series:not(.edge)")


def point_at(page, title, step):
    over = chart(page, title).locator(".u-over")
    left = chart(page, title).locator(".plot").evaluate("(it, step) => it.plot.valToPos(step, 'x')", step)
    over.hover(position={"x": left, "y": 30})


def test_the_zoom_added_charts_and_hidden_series_survive_a_reload_going_back_and_a_link(
    browser, url, tmp_path
):
    write_steps(tmp_path, range(1, 21))

    def expect_view(page, zoomed, added, hidden):
        expect(page.locator("figure h3")).to_have_text(["Reward", "Length", *["epoch"] * added])
        expect(page.locator("#unzoom:visible")).to_have_text(["Steps 5 to 12: show all"] * zoomed)
        expect(legend(page, "Reward")).to_have_text(
            ["step12", "reward6"] if zoomed else ["step20", "reward10"]
        )
        expect(page.locator(".u-series.u-off th")).to_have_text(["max"] * hidden)

    with watched_page(browser, url) as page:
        point_at(page, "Reward", 5.5)
        page.mouse.down()
        point_at(page, "Reward", 11.5)
        page.mouse.up()
        page.locator("#add-metric").select_option("epoch")
        expect(chart(page, "epoch")).to_be_visible()
        legend(page, "Length").get_by_text("max").click()
        expect_view(page, True, True, True)
        assert page.url == f"{url}#overview?zoom=5-12&chart=epoch&hide=Length/max"
        with watched_page(browser, page.url) as elsewhere:
            expect_view(elsewhere, True, True, True)
        page.get_by_role("link", name="Samples").click()
        page.reload()
        page.get_by_role("link", name="Overview").click()
        expect_view(page, True, True, True)
        page.go_back(), page.go_back()
        for view in [(True, True, False), (True, False, False), (False, False, False)]:
            page.go_back()
            expect_view(page, *view)
        page.go_forward()
        expect_view(page, True, False, False)


def test_each_value_is_shown_at_its_own_step_and_each_set_at_a_glance(browser, url, tmp_path, capsys):
    before = evaluation("easy", 30, 0.25, 0) | evaluation(HTML, 10, 0.5, 0) | {"completions/max_length": 7}
    write_steps(tmp_path, range(1, 10), {1: before | {"jepo/bound": -3, "eval/easy/jepo/bound": -4}})
    tiles = ".tile:has-text('Held out')"
    with watched_page(browser, url, viewport={"width": 390, "height": 800}) as page:
        expect(legend(page, "Held-out pass@1")).to_have_text(["step0", f"{HTML}0.5", "easy0.25"])
        expect(legend(page, "JEPO bound")).to_have_text(["step1", "training-3", "easy-4 (step 0)"])
        expect(page.locator(tiles).last).to_have_text(f"Held out: {HTML}, pass@10.5reward 10before training")
        assert re.search(r"eval/easy/pass@1 +0.250 +- +step 0", terminal(tmp_path, capsys))

        beside_training = evaluation("easy", 40, 0.75, 10, (17, 20)) | evaluation(
            HTML, 5, 0.125, 10, (17, 24)
        )
        write_steps(tmp_path, range(10, 31), {25: beside_training})
        expect(legend(page, "Held-out reward")).to_have_text(["step17–24", f"{HTML}5", "easy40 (step 17–20)"])
        drawn_at = chart(page, "Held-out reward").locator(".plot").evaluate("it => it.plot.data[0]")
        assert drawn_at == [0, 18.5, 20.5]
        expect(page.locator(tiles)).to_have_text(
            [
                "Held out: easy, pass@10.25 → 0.75reward 30 → 40before training and at step 17–20",
                f"Held out: {HTML}, pass@10.5 → 0.125reward 10 → 5before training and at step 17–24",
            ]
        )
        assert chart(page, "Held-out pass@1").locator(".plot").evaluate("it => it.plot.scales.y.max") <= 1
        point_at(page, "Reward", 7)
        expect(legend(page, "Reward")).to_have_text(["step7", "reward3.5"])
        expect(legend(page, "Held-out reward")).to_have_text(["step0", f"{HTML}10", "easy30"])
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390

    assert re.search(r"eval/easy/pass@1 +0.250 +0.750 +steps 17–20", terminal(tmp_path, capsys))


def test_a_mean_of_many_steps_names_them(browser, url, tmp_path):
    write_steps(tmp_path, range(1, 1201))
    with watched_page(browser, url) as page:
        expect(legend(page, "Reward")).to_have_text(["step1,198–1,200", "reward600"])


def test_typing_in_the_closed_picker_adds_no_chart_until_enter(browser, url, tmp_path):
    write_steps(tmp_path, range(1, 4))
    with watched_page(browser, url) as page:
        expect(page.locator("#add-metric")).to_be_visible()
        page.locator("#add-metric").focus()
        page.keyboard.type("re")
        page.keyboard.press("ArrowUp")
        assert page.locator("#add-metric").input_value() == "epoch" and page.url == url
        page.keyboard.press("Enter")
        expect(page.locator("figure h3")).to_have_text(["Reward", "Length", "epoch"])


def test_a_bad_address_or_value_stays_text_and_leaves_the_page_working(browser, url, tmp_path):
    write_steps(tmp_path, range(1, 4), metrics={"loss": float("nan")})
    with watched_page(browser, f"{url}#{quote(HTML)}?zoom=9-x&hide=%&chart={quote(HTML)}") as page:
        expect(chart(page, HTML)).to_contain_text("No step has this metric")
        expect(legend(page, "Reward")).to_have_text(["step3", "reward1.5"])
        page.get_by_role("button", name="Remove").click()
        expect(page.locator("figure h3")).to_have_text(["Reward", "Length"])
        expect(page.locator("#phase")).to_have_text("running")


def test_the_page_learns_how_the_run_ended_before_its_dashboard_goes(browser, tmp_path):
    write_steps(tmp_path, range(1, 4))
    with contextlib.ExitStack() as pages:
        with own_dashboard(tmp_path) as url:
            front, back = (pages.enter_context(watched_page(browser, url)) for _ in range(2))
            back.add_init_script(BACKGROUND_TAB)
            back.reload()
            for page in (front, back):
                expect(page.locator("#tiles")).to_contain_text("about 7 min left")
            write_steps(tmp_path, [4], phase="stopped")
        for page in (front, back):
            expect(page.locator("#offline")).to_contain_text("The run has ended")
            expect(page.locator("#phase")).to_have_text("stopped")
            expect(page).to_have_title("run, stopped, step 4 · Rollstream")
            expect(page.locator("#tiles")).to_contain_text(re.compile("ended .* ago"))


def test_a_run_whose_end_is_unknown_promises_no_time_left(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("rollstream.dashboard.server._LINGER_S", 0)
    (folder := tmp_path / "my run").mkdir()
    write_steps(folder, range(1, 4))
    with contextlib.ExitStack() as pages:
        with own_dashboard(folder) as url:
            page = pages.enter_context(watched_page(browser, url))
            expect(page.locator("#tiles")).to_contain_text(re.compile("min left.*No warnings"))
        expect(page.locator("#phase")).to_have_text("offline")
        expect(page.locator("#tiles")).to_contain_text(re.compile("a step, last heard .* ago.*Unknown"))
        expect(page.locator("#offline code")).to_have_text(f"rollstream dashboard '{folder}'")


def raised(error, cause=None):
    try:
        raise error from cause
    except Exception:
        return traceback.format_exc()


def test_an_errors_row_names_its_type_and_stays_open_in_the_address(browser, url, tmp_path, capsys):
    error = "On train.jsonl:4:\n" + raised(ValueError(f"the judge said:\n{HTML}"))
    problem = {"time": 1.5, "kind": "reward_errors", "name": "judge", "task_id": "7", "error": error}
    problems = [problem, problem | {"task_id": "8"}]
    write_steps(tmp_path, [1], problems=problems, problem_counts={"reward_errors/judge": 2})
    with watched_page(browser, f"{url}#errors") as page:
        expect(page.locator("summary code")).to_have_text([f"ValueError: the judge said: {HTML}"] * 2)
        page.get_by_text("task 7").click()
        expect(page.locator("details[open]")).to_have_count(1)
        page.reload()
        expect(page.locator("details[open]")).to_contain_text("task 7")
    assert "reward_errors/judge: 2  ValueError: the judge said: <img" in terminal(tmp_path, capsys)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (raised(KeyError("a")), "KeyError: 'a'"),
        (raised(OSError("\nfirst\n  second\x1b")), r"OSError: first second\x1b"),
        (raised(TypeError("outer"), ValueError("inner")), "TypeError: outer"),
        (
            raised(ExceptionGroup("tasks", [ValueError("one")])),
            "ExceptionGroup: tasks (1 sub-exception) ValueError: one",
        ),
        (raised(ValueError("x" * 5000)), f"ValueError: {'x' * 188}…"),
        ("On a.csv:2:\nit took longer than 3 s", "it took longer than 3 s"),
        ("", ""),
    ],
    ids=range(7),
)
def test_an_errors_headline(error, expected):
    assert headline(error) == expected


def test_the_pipeline_shows_the_runs_own_roles_and_a_falling_kl_is_good(browser, url, tmp_path, capsys):
    teacher = {"name": "t", "role": "teacher", "host": "big", "pid": 7, "ready": True, "version": None}
    teacher |= {"busy": 2, "rates": {"groups": 0.5, "tokens": 90}, "totals": {}, "engine": "vllm on cuda"}
    queues = {"teacher-a-1": {"waiting": 2, "taken": 2}, "teacher-b-2": {"waiting": 3, "taken": 0}}
    status = {"algorithm": "distill", "roles": ["generator", "reward", "teacher"], "queues": queues}
    kl = {step: {"distill/kl": 1 / step} for step in range(1, 5)}
    write_steps(tmp_path, range(1, 5), kl, workers=[teacher], **status)
    assert re.search(
        r"2 teacher-a-1, 3 teacher-b-2.*teacher +big +7 +2 +30 +90", terminal(tmp_path, capsys), re.S
    )
    with watched_page(browser, url) as page:
        expect(page.locator(".stage h3")).to_have_text(
            ["Generators (0)", "Teachers (1)", "Reward workers (0)", "Learner"]
        )
        expect(page.locator(".queue b")).to_have_text(["0", "5", "0", "0"])
        expect(page.locator(".tile").filter(has_text="KL to the teacher").locator(".good")).to_have_text(
            "0.25"
        )
        write_status(tmp_path, algorithm="sft", roles=[])
        expect(page.locator(".stage h3")).to_have_text(["Learner"])
