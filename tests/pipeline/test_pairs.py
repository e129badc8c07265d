"""Features meet: a few real runs in which every two features are each on and off together.

The runs are on-policy with large updates, so sampler and learner must agree on every token of every step.
"""

from itertools import combinations, product
from typing import get_args

import pytest
from transformers import AutoModelForCausalLM

from common.config.algorithm import AlgorithmConfig
from common.config.generator import GeneratorConfig
from common.keys import Keys
from tests.support.families import FAMILIES
from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model
from tests.support.pairs import (
    FAMILY,
    GROUPS,
    HYBRID,
    STEPS,
    SUBMITTED,
    Run,
    begin_the_replies,
    check_evaluation,
    check_model,
    check_sampling,
    configure,
    give_as_objects,
    train,
)

RUNS = [
    Run("grpo", rewind=True),
    Run("grpo", submitted=True, kill=True, hybrid=True, own=True, objects=True),
    Run(
        "grpo",
        "vllm",
        lora=True,
        ranks="ddp",
        turns=True,
        evaluation=True,
        dynamic=True,
        hybrid=True,
        own=True,
        objects=True,
    ),
    Run("gdpo", ranks="fsdp", dynamic=True, submitted=True, own=True),
    Run(
        "gdpo", "vllm", lora=True, turns=True, evaluation=True, kill=True, hybrid=True, rewind=True, url=True
    ),
    Run("jepo", lora=True, ranks="fsdp", hybrid=True, own=True),
    Run("jepo", "vllm", evaluation=True, dynamic=True, submitted=True, kill=True, rewind=True, url=True),
    Run(
        "priorzero",
        lora=True,
        ranks="fsdp",
        turns=True,
        evaluation=True,
        submitted=True,
        kill=True,
        rewind=True,
        best=True,
        own=True,
    ),
    Run("priorzero", "vllm", turns=True, hybrid=True),
]
# An algorithm, a feature and its value, and the reason.
REFUSED = [
    ("jepo", "turns", True, "JEPO scores one chain of thought, so it cannot train on episodes"),
    ("priorzero", "turns", False, "priorzero searches in an environment"),
    ("priorzero", "dynamic", True, "dynamic_sampling would have no effect: PriorZero has its own losses"),
]


def pairs(run):
    values = run._replace(ranks=bool(run.ranks))._asdict().items()
    values = [(name, value) for name, value in values if name not in ("best", "url", "own", "objects")]
    return set(combinations(values, 2))


def test_the_table_covers_every_pair():
    elsewhere = {"sft", "distill"}  # in tests/supervised and tests/distillation
    algorithms = set(get_args(AlgorithmConfig.model_fields["name"].annotation)) - elsewhere
    engines = set(get_args(GeneratorConfig.model_fields["engine"].annotation)) - {"auto"}
    switches = [(False, True)] * (len(Run._fields) - 2)
    wanted = {pair for values in product(algorithms, engines, *switches) for pair in pairs(Run(*values))}
    refused = {(("algorithm", algorithm), (feature, value)) for algorithm, feature, value, _ in REFUSED}
    assert {pair for run in RUNS for pair in pairs(run)} == wanted - refused


def test_an_episode_cannot_continue_a_begun_reply(pipeline):
    learner = begin_the_replies(configure(pipeline, Run("grpo", turns=True))).learner().finish(2)
    assert "an episode cannot begin within an assistant turn" in learner.stderr


@pytest.mark.parametrize(("algorithm", "feature", "value", "reason"), REFUSED)
def test_a_pair_that_cannot_work_is_refused_at_the_start(pipeline, algorithm, feature, value, reason):
    run = Run(algorithm, turns=algorithm == "priorzero")._replace(**{feature: value})
    assert reason in configure(pipeline, run).learner().finish(2).stderr
    assert not pipeline.run_dir.exists()


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[pytest.mark.vllm] * (run.engine == "vllm")) for run in RUNS], ids=str
)
def test_features_work_together(pipeline, redis_server, run):
    # JEPO's is a base model with no chat template, and with few tokens so that it writes the marker.
    base = {"chat": False, "alphabet": DIGITS_AND_LETTERS} if run.algorithm == "jepo" else {}
    family = (HYBRID if run.hybrid else FAMILY)[run.algorithm]
    shape = FAMILIES[family].config if run.hybrid else {}
    model = make_tiny_model(pipeline.folder / "model", family, **base, **shape)
    configure(pipeline, run).configure(model={"name": str(model)})
    if run.objects:
        give_as_objects(pipeline)

    learner, generator = train(pipeline, run)
    assert [event["engine"] for event in generator.events("engine started")] == [run.engine]
    assert generator.events("the run is finished")[0]["digest"] == learner.events("finished")[0]["digest"]
    loaded = learner.events("model loaded")[0]
    assert (loaded["ranks"], loaded["path"]) == (2 if run.ranks else 1, "plain" if run.hybrid else "fast")
    assert len(generator.events("sampler and learner agree")) == 2
    for check in (check_sampling, check_algorithm, check_model, check_turns, check_evaluation, check_prompts):
        check(pipeline, run)
    if run.best:
        check_best_model(pipeline, run)
    in_redis = redis_server.client.exists(Keys("default", pipeline.run_id()).weights("differences"))
    assert ((pipeline.folder / "store").is_dir(), bool(in_redis)) == (run.url, not run.url)


def check_algorithm(pipeline, run):
    first = pipeline.metrics()[0]
    group = next(sample for sample in pipeline.samples() if sample["answer"] == "0")
    assert ("priorzero/return_loss" in first) == (run.algorithm == "priorzero")
    assert ("loss/gate_slope" in first) == (run.own and run.algorithm != "priorzero")
    assert ("advantage/baseline" in first) == (run.own and run.algorithm == "grpo")
    if run.algorithm == "priorzero":
        assert sum(each["visits"] for each in group["episodes"][0]["turns"][0]["search"]) == 8
    elif run.algorithm == "jepo":
        assert first["jepo/reference_tokens"] == len(" 0") + 1
        assert first.get("jepo/group_ratio", 1) == pytest.approx(1 / GROUPS if run.dynamic else 1)
    else:
        rewards, advantages = group["rewards"]["by_row"], group["advantages"]
        assert advantages[rewards.index(min(rewards))] < 0 < advantages[rewards.index(max(rewards))]


def check_turns(pipeline, run):
    first = [sample for sample in pipeline.samples() if sample["step"] == 1]
    episodes = [episode for sample in first for episode in sample.get("episodes", [])]
    assert [len(episode["turns"]) for episode in episodes] == [2] * (4 * GROUPS * run.turns)
    if run.algorithm in ("grpo", "gdpo"):
        trained = pipeline.metrics()[0]["batch/trained_tokens_per_step"]
        tokens = sum(sum(sample["lengths"]) for sample in first)
        if run.turns:
            assert trained <= tokens - len("again") * len(episodes), "observations are not trained on"
        else:  # Random bytes do not survive decoding, so encoding the text again would give other tokens.
            assert trained == tokens < sum(len(text.encode()) for s in first for text in s["completions"])


def check_best_model(pipeline, run):
    best, models = pipeline.summary()["evaluation"]["best"], pipeline.run_dir / "models"
    assert best["eval/test/version_min"] == best["eval/test/version_max"] == best["step"]
    compared = pipeline.metrics()[run.rewind :]  # a rewind past the best model starts the comparison again
    assert best["eval/test/reward"] >= max(m.get("eval/test/reward", 0) for m in compared)
    folders = (
        models / "best",
        models / f"step-{best['step']:08d}" if best["step"] else pipeline.folder / "model",
    )
    kept, scored = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in folders)
    assert all(kept[name].equal(scored[name]) for name in scored)


def check_prompts(pipeline, run):
    """Each prompt is trained once, or is dropped by dynamic sampling for having no signal."""
    ledger, answers = pipeline.summary()["ledger"], [sample["answer"] for sample in pipeline.samples()]
    offered = ["0", "1", "2", *SUBMITTED * run.submitted, *map(str, range(3, 64))]
    # Where nothing was earned, the hybrid has JEPO's signal.
    without_signal = () if not run.dynamic else (2,) if run.algorithm == "jepo" else (1, 2)
    kept = [answer for answer in offered if int(answer) % 3 not in without_signal][: STEPS * GROUPS]
    assert sorted(answers) == sorted(kept)
    first = next(sample for sample in pipeline.samples() if sample["answer"] == "0")
    assert run.turns or first["prompt"][-1] == {"role": "assistant", "content": "so"}
    assert (ledger["trained"], ledger["in_flight"]) == (STEPS * GROUPS, 0)
    dropped, filtered = ledger["dropped"], offered.index(kept[-1]) + 1 - len(kept)
    assert ledger["issued"] == ledger["trained"] + sum(dropped.values())
    assert (dropped.pop("rewound", 0) >= GROUPS) == run.rewind
    if run.rewind and run.dynamic:  # the abandoned step may have filtered some too
        assert dropped.pop("no_signal") >= filtered and not dropped
    else:
        assert dropped == ({"no_signal": filtered} if run.dynamic else {})
    if run.dynamic:
        assert pipeline.metrics()[0]["frac_reward_zero_std"] > 0, "reported before filtering"
