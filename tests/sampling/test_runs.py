"""Real runs in which the sampling options meet the other features. Sampler and learner must agree."""

import signal
from functools import partial

import pytest

from tests.support.families import FAMILIES
from tests.support.faults import die_after_step, same_bits, save_when_revived
from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model
from tests.support.pairs import FAMILY, HYBRID, STEPS, Run, check_evaluation, check_sampling, configure

STOP = ["3", "e", "q", "x"]
RUNS = [
    pytest.param(
        Run("gdpo", "vllm", lora=True, ranks="ddp", turns=True, evaluation=True),
        "score_centering",
        marks=pytest.mark.vllm,
    ),
    (Run("jepo", hybrid=True, evaluation=True, kill=True), "auto"),
]


@pytest.mark.parametrize(("run", "loss"), RUNS, ids=str)
def test_truncation_and_stop_strings_work_with_other_features(pipeline, run, loss):
    base = {"chat": False, "alphabet": DIGITS_AND_LETTERS} if run.algorithm == "jepo" else {}
    family = (HYBRID if run.hybrid else FAMILY)[run.algorithm]
    shape = FAMILIES[family].config if run.hybrid else {}
    model = make_tiny_model(pipeline.folder / "model", family, **base, **shape)
    configure(pipeline, run).configure(
        model={"name": str(model)},
        # At this temperature and rate the model keeps a choice, so that every step has a gradient.
        sampling={"top_k": 5, "top_p": 0.8, "stop": STOP, "temperature": 1.5},
        learner={"learning_rate": 2e-3},
        algorithm={"loss": loss},
        evaluation={"top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1, "presence_penalty": 0.5},
    )
    workers = [pipeline.generator(), pipeline.reward_worker()]
    learner = pipeline.learner(faults=[partial(die_after_step, 3)] if run.kill else [])
    if run.kill:
        learner.finish(-signal.SIGKILL)
        learner = pipeline.learner(faults=[save_when_revived])
    for process in (learner, *workers):
        process.finish()

    check_sampling(pipeline, run)
    check_evaluation(pipeline, run)
    assert len(workers[0].events("sampler and learner agree")) == 2
    assert not pipeline.summary()["ledger"]["dropped"]
    for step in pipeline.metrics():
        assert step["sampling/sampling_logp_difference/max"] < 1e-4
        assert step["entropy"] < 1.61, "that of five equally likely tokens"
    for sample in pipeline.samples():
        turns = [turn for episode in sample.get("episodes", []) for turn in episode["turns"]]
        texts = [turn["reply"] for turn in turns] or sample["completions"]
        assert not any(string in text[:-1] for string in STOP for text in texts)
    if run.kill:
        assert learner.events("resumed")[0]["replayed_steps"] == 1
        assert same_bits(pipeline.folder / "at-death.safetensors", pipeline.folder / "revived.safetensors")


def test_tasks_keep_their_options_over_a_resume_that_changes_them(pipeline):
    """The weights stand still, so any gap is a task that was trained over another set than it sampled."""
    pipeline.configure(
        rewards=[{"use": "rewards.py:noise"}],
        sampling={"top_p": 0.5},
        algorithm={"max_staleness": 2, "adaptive_staleness": False},
        learner={"steps": STEPS + 2, "learning_rate": 1e-12},
    )
    workers = [pipeline.generator(), pipeline.reward_worker()]
    first = pipeline.learner(faults=[partial(die_after_step, 2)]).finish(-signal.SIGKILL)
    assert first.events("top-p and min-p keep at most sampling.top_k tokens")[0]["top_k"] == 64
    pipeline.learner("sampling.top_p=1", "sampling.top_k=2", "algorithm.loss=score_centering").finish()
    for worker in workers:
        worker.finish()
    metrics = pipeline.metrics()
    assert max(step["sampling/sampling_logp_difference/max"] for step in metrics) < 1e-4
    assert metrics[2]["entropy"] > 0.7 > metrics[-1]["entropy"], "the third step's tasks were issued before"
    assert not pipeline.summary()["ledger"]["dropped"]
