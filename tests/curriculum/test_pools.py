"""Which rows are drawn, and what the pools make of their groups."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import fmean

import pytest

from common.draw import Draw
from common.errors import InputError
from common.messages import RewardError, decode, encode
from learner.algorithms import make_algorithm
from learner.curriculum import pools
from learner.curriculum.pools import Mark, Move, PoolChange, Pools
from learner.curriculum.review import verdict
from learner.data import training
from learner.flow.ledger import Arrived, Filtered, Ledger
from learner.flow.state import State
from learner.flow.supply import Supply
from learner.rewind.collapse import Trend
from tests.support.curriculum import INFO, ScriptedRun, rows_with, scored_with
from tests.support.data_files import data_config, write_rows
from tests.support.groups import task

pytestmark = pytest.mark.quick

MOSTLY_DEAD = [0, 1, 0.5, 0, 1]
ENDLESS = "data.epochs=null"


def config_of(folder, chances, *overrides, **data):
    rows = None if chances is None else rows_with(chances)
    return data_config(folder, rows, "sampling.group_size=8", *overrides, **{"curriculum": {}, **data})


def start(*arguments, **data):
    return ScriptedRun(config_of(*arguments, **data))


def sizes(run):
    return [run.metrics[-1][f"curriculum/{pool}"] for pool in ("new", "active", "easy", "hard")]


def mean(run, key, since=0):
    return fmean(line[key] for line in run.metrics[since:] if key in line)


def test_rows_land_in_their_pools_and_the_sampling_goes_to_the_active_ones(tmp_path):
    run = start(tmp_path, MOSTLY_DEAD * 40, ENDLESS).run(120)
    assert sizes(run) == [0, 40, 80, 80]
    assert Counter(Mark(mark).pool for mark in run.ledger.pools.marks) == {
        "active": 40,
        "easy": 80,
        "hard": 80,
    }
    assert mean(run, "curriculum/signal_ratio", -40) > 0.75


def test_repeats_help_within_the_first_pass_and_keep_to_their_limit(tmp_path):
    run = start(tmp_path, MOSTLY_DEAD * 1000, "data.curriculum.max_repeats=5").run(100)
    assert run.data.passes < 0.1
    assert mean(run, "curriculum/signal_ratio", 20) > 0.5
    assert max(Counter(prompt.origin for prompt in run.prompts).values()) == 1 + 5
    assert {prompt.answer for prompt in run.prompts if prompt.draw.repeat} == {"0.5"}


@pytest.mark.parametrize("shuffle", [True, False])
def test_data_whose_groups_have_signal_is_drawn_as_without_a_curriculum(tmp_path, shuffle):
    data = {"shuffle": shuffle, "epochs": 2}
    runs = [start(tmp_path, [0.5] * 50, curriculum=on, **data).run() for on in ({}, None)]
    assert [p.origin for p in runs[0].prompts] == [p.origin for p in runs[1].prompts]
    assert runs[1].ledger.pools == Pools() and not any(prompt.draw for prompt in runs[1].prompts)


def test_each_retired_row_is_tried_again_at_even_intervals(tmp_path):
    run = start(tmp_path, [0, 1] * 200, ENDLESS, "algorithm.max_staleness=0").run(50)
    passes = {}
    for prompt in run.chooser.prompts(run.ledger.pools, 50):
        if (number := (run.data.position["drawn"][0] - 1) // 400) > 60:
            break
        passes.setdefault((prompt.answer, prompt.origin), []).append(number)
    gaps = {(answer, b - a) for (answer, _), numbers in passes.items() for a, b in pairwise(numbers)}
    assert (len(passes), gaps) == (400, {("0", 10), ("1", 20)})


def test_with_every_row_retired_the_run_goes_on_and_finds_those_that_come_within_reach(tmp_path):
    run = start(tmp_path, [0] * 24, ENDLESS).run(20)
    assert (sizes(run), run.ledger.trained) == ([0, 0, 0, 24], 160)
    run.chance = lambda prompt: 0.5 * (prompt.draw.row < 6)
    assert sizes(run.run(12)) == [0, 6, 0, 18]


def test_a_step_can_end_while_retired_rows_are_passed_over(tmp_path):
    run = start(tmp_path, MOSTLY_DEAD * 20, ENDLESS).run(20)
    state, batch = State(run.ledger, journal=None), run.ledger.next_batch(more_prompts=False)
    supply = Supply(state, run.data)

    def step():
        assert state.changed.acquire(blocking=False)
        if batch:
            run.step(batch)
            batch.clear()
        state.changed.release()

    with ThreadPoolExecutor(1) as main_thread, state.changed:
        run.data.before_row = lambda: main_thread.submit(step).result()
        supply.draw(64)
    assert (len(supply.take(64)), run.ledger.version) == (64, 21)


def test_an_active_row_is_retired_by_its_second_group_in_a_row_without_signal(tmp_path):
    run, marks = start(tmp_path, [0.5], ENDLESS, "learner.groups_per_step=1", "algorithm.max_staleness=0"), []
    for chance in (0.5, 1, 0.5, 1, 1, 0, 0.5):
        run.chance = lambda _, chance=chance: chance
        marks.append(run.run(1).ledger.pools.mark(0).name)
    assert marks == ["ACTIVE", "FADING", "ACTIVE", "FADING", "EASY", "HARD", "ACTIVE"]


def test_a_row_that_is_in_a_batch_several_times_is_counted_once(tmp_path):
    run = start(tmp_path, [0, 0.5, 1], ENDLESS).run(10)
    assert {sum(line[f"curriculum/{p}"] for p in ("active", "easy", "hard")) for line in run.metrics} == {3}
    assert sizes(run) == [0, 1, 1, 1]


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_run_has_the_planned_steps(tmp_path, epochs):
    run = start(tmp_path, MOSTLY_DEAD * 21, epochs=epochs).run()
    assert (len(run.prompts), run.data.epoch) == (105 * epochs, epochs)
    assert run.ledger.version == run.config.planned_steps(105)


def test_unusable_rows_do_not_shorten_the_run_with_each_further_pass(tmp_path):
    rows = rows_with([0] * 40) + [{"prompt": f"{n}" + "long" * 9, "answer": "0"} for n in range(40)]
    run = ScriptedRun(data_config(tmp_path, rows, curriculum={}, epochs=3, max_prompt_tokens=20)).run()
    assert run.data.passes > 10 and len(run.prompts) == 3 * 40
    assert sizes(run) == [40, 0, 0, 40]


def two_sources(folder, weights):
    files = [("dead.jsonl", rows_with([1] * 60)), ("mixed.jsonl", rows_with([0, 0, 0.5] * 20, 100))]
    train = [
        {"path": write_rows(folder / n, rows), "weight": w}
        for (n, rows), w in zip(files, weights, strict=True)
    ]
    return start(folder, None, ENDLESS, train=train).run(100)


def test_sources_with_weights_keep_their_shares(tmp_path):
    run = two_sources(tmp_path, [1, 3])
    for end in range(40, 801, 40):
        assert sum("dead" in prompt.origin for prompt in run.prompts[:end]) == end // 4
    assert sizes(run) == [0, 20, 60, 40]
    assert fmean(prompt.answer == "0.5" for prompt in run.prompts[400:] if "mixed" in prompt.origin) > 0.8
    assert mean(run, "curriculum/reward", -30) == pytest.approx(1 / 4 + 3 / 4 * 1 / 6, abs=0.03)


def test_supervised_rows_are_in_no_pool(tmp_path):
    sampled, examples = (
        write_rows(tmp_path / name, rows_with([0, 1] * 4)) for name in ("a.jsonl", "b.jsonl")
    )
    train = [{"path": examples, "weight": 1, "supervised": True}, {"path": sampled, "weight": 1}]
    run = start(tmp_path, None, train=train).run()
    assert (sizes(run), run.data.passes) == ([0, 0, 4, 4], 1)


def test_sources_without_weights_count_as_one_table(tmp_path):
    run = two_sources(tmp_path, [None, None])
    assert sizes(run) == [0, 20, 60, 40]
    assert fmean("dead" in prompt.origin for prompt in run.prompts[400:]) < 0.15
    assert {p.origin.partition(":")[0] for p in run.prompts if p.draw.repeat} == {"mixed.jsonl"}


def test_the_reward_of_all_rows_is_estimated_and_retiring_easy_ones_is_no_collapse(tmp_path):
    chances = [1] * 9 + [0.25]
    run = start(
        tmp_path, chances * 100, ENDLESS, "data.curriculum.max_repeats=0", "data.curriculum.retry_easy=0.02"
    )
    run.run(260)
    assert mean(run, "reward", -100) < 0.45
    assert mean(run, "curriculum/reward", -100) == pytest.approx(fmean(chances), abs=0.02)
    collapsed = {}
    for metric in ("reward", "curriculum/step_reward"):
        trend = Trend(metric, 10)
        for step, line in enumerate(run.metrics, 1):
            trend.add(line | {"step": step, "batch/groups": 8})
            collapsed[metric] = collapsed.get(metric) or bool(trend.collapse)
    assert collapsed == {"reward": True, "curriculum/step_reward": False}


def test_that_estimate_is_steady_on_a_small_set_and_follows_the_retired_rows(tmp_path):
    run = start(tmp_path, MOSTLY_DEAD * 6, ENDLESS).run(16)
    assert all(abs(line["curriculum/reward"] - 0.5) < 0.06 for line in run.metrics[4:])
    run.chance = lambda _: 1
    assert run.run(60).metrics[-1]["curriculum/reward"] > 0.9


def test_groups_that_dynamic_sampling_dropped_count_unless_their_scores_are_outdated(tmp_path):
    run = start(tmp_path, [0, 1, 1, 0.5], "algorithm.dynamic_sampling=true", shuffle=False)
    hard, easy, outdated, active = map(run.score, run.issue())
    for scored in (hard, easy, outdated.model_copy(update={"scoring": "other"})):
        run.ledger.apply(Filtered(scored=scored))
    run.ledger.apply(Arrived(scored=active))
    run.step([active])
    assert sizes(run) == [1, 1, 1, 1]


def test_a_resumed_run_draws_what_the_uninterrupted_one_does(tmp_path):
    config = config_of(tmp_path, MOSTLY_DEAD * 20, epochs=4)
    whole, run, prompts = ScriptedRun(config).run(), ScriptedRun(config), []
    for _ in range(10):
        prompts += run.run(5).prompts
        run = run.resumed()
    assert [(p.origin, p.draw) for p in prompts] == [(p.origin, p.draw) for p in whole.prompts]
    assert encode(run.ledger.pools) == encode(whole.ledger.pools)


@pytest.mark.parametrize(
    ("change", "keeps_marks", "keeps_queue"),
    [
        ("learner.learning_rate=0.1", True, True),
        ("data.curriculum.max_repeats=1", True, False),
        ("data.max_prompt_tokens=9", True, False),
        ("data.curriculum.min_spread=0.1", False, False),
        ("rewards.0.weight=2", False, False),
        ("sampling.max_new_tokens=99", False, False),
        ("data.curriculum=null", False, False),
    ],
)
def test_other_settings_keep_what_still_holds(tmp_path, change, keeps_marks, keeps_queue):
    run = start(tmp_path, MOSTLY_DEAD * 20, ENDLESS).run(6)
    now = run.resumed(config_of(tmp_path, MOSTLY_DEAD * 20, ENDLESS, change))
    assert (any(now.ledger.pools.marks), any(now.ledger.pools.queues.values())) == (keeps_marks, keeps_queue)


def test_it_can_be_switched_on_and_off_at_a_resume_without_changing_the_length(tmp_path):
    off, on = (config_of(tmp_path, MOSTLY_DEAD * 16, curriculum=each, epochs=6) for each in (None, {}))
    run = ScriptedRun(off).run(5)
    for key in ("passed_over", "repeated"):  # as the release stored it
        del run.ledger.data_position[key]
    run = run.resumed(on).run(30)
    assert sizes(run) == [0, 16, 32, 32]
    run = run.resumed(off).run()
    assert (run.ledger.trained, run.ledger.pools) == (6 * 80, Pools())
    assert fmean(prompt.answer == "0.5" for prompt in run.prompts) < 0.3


def test_the_queue_is_bounded_and_far_rows_take_little_room_in_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "MAX_QUEUED", 3)
    ledger = Ledger(config=config_of(tmp_path, [0]))
    moves = [Move(row=9_999_999 - n, part=0, mark=Mark.ACTIVE, repeat=1) for n in range(5)]
    ledger.pools.apply(PoolChange(moves=moves, tallies={}), step=1)
    assert list(ledger.pools.queues[0]) == [9_999_997, 9_999_996, 9_999_995]
    assert len(ledger.pools.marks) == 10**7 and len(encode(ledger.pools)) < 2000
    assert decode(encode(ledger), Ledger).pools == ledger.pools


TWO = "rewards=[{use: math}, {use: length}]"
GDPO, HYBRID = "algorithm.name=gdpo", "algorithm={name: jepo, jepo: {hybrid: true}}"
FAILED = [RewardError(reward="math", completions=[2], traceback="")]


@pytest.mark.parametrize(
    ("settings", "math", "length", "errors", "expected"),
    [
        ([], [1, 1, 1], [0, 0, 0], [], "EASY"),
        ([], [0.5, 0.5, 0.5], [1, 1, 1], [], "HARD"),
        (["evaluation.correct_at=0.5"], [0.5, 0.5, 0.5], [0, 0, 0], [], "EASY"),
        ([], [1, 1, 1], [0, 0, 0.01], [], "ACTIVE"),
        (["data.curriculum.min_spread=0.1"], [1, 1, 1], [0, 0, 0.1], [], "EASY"),
        (["data.curriculum.min_spread=0.1"], [1, 1, 1], [0, 0, 0.2], [], "ACTIVE"),
        (["data.curriculum.reward=math"], [0, 0, 0], [0, 0, 0.5], [], "HARD"),
        (["data.curriculum.reward=math"], [None] * 3, [0, 0, 0.5], [], "ACTIVE"),
        ([], [None] * 3, [None] * 3, [], None),
        ([], [0, 0, None], [0, 0, 0], FAILED, None),
        ([], [0, 1, None], [0, 0, 0], FAILED, "ACTIVE"),
        ([], [0, 0, 1], [1, 1, 0], [], "HARD"),
        ([GDPO], [0, 0, 1], [1, 1, 0], [], "ACTIVE"),
        ([GDPO, "data.curriculum.min_spread=0.1"], [1, 1, 1], [0, 0, 0.1], [], "EASY"),
        ([HYBRID], [0, 0, 0], [0, 0, 0], [], "ACTIVE"),
        ([HYBRID], [1, 1, 1], [0, 0, 0], [], "EASY"),
    ],
)
def test_verdicts(tmp_path, settings, math, length, errors, expected):
    config = config_of(tmp_path, [0], TWO, *settings)
    scored = scored_with(config, task(1, group_size=3), errors, math=math, length=length)
    found = verdict(scored, make_algorithm(config, INFO))
    assert (found and found.name) == expected


def test_a_submitted_prompt_and_an_unscored_group_move_no_row(tmp_path):
    run = start(tmp_path, [0])
    (drawn,) = run.issue()
    assert drawn.prompt.draw == Draw(row=0)
    unscored = scored_with(run.config, drawn, length=[None] * 8)
    run.ledger.apply(Arrived(scored=unscored))
    run.ledger.filtered.append(scored_with(run.config, task(9), length=[1, 1]))
    run.step([unscored])
    assert sizes(run) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=null", "data.submitted=true"], "and there are none"),
        (["algorithm.name=jepo"], "jepo learns from those as well"),
        (["sampling.group_size=1", "algorithm.advantage=reinforce"], "raise sampling.group_size"),
        (["data.curriculum.reward=lenght"], "did you mean 'length'"),
        (["data.curriculum.max_repeats=0"], "would have no effect, as one epoch"),
        (["data.curriculum={max_repeats: 0, signal_target: 0.5}"], "signal_target would have no effect"),
        (["data.train=[{path: a.jsonl}, {path: b.jsonl, supervised: true}]"], "give each source"),
        (["data.train=[{path: a.jsonl, supervised: true, weight: 1}]", "data.submitted=true"], "all of data"),
        (["data.curriculum.retry_easy=0"], "retry_easy"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        config_of(tmp_path, [0], *overrides)


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MAX_CURRICULUM_ROWS", 2)
    with pytest.raises(InputError, match=r"at most 2 rows; data\.train has 3"):
        start(tmp_path, [0] * 3)
