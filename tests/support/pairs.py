"""A small real run with any choice of features on, and the checks that the pairwise tests share."""

import contextlib
import json
import shutil
import signal
from functools import partial
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

import rollstream
from tests.support.compose import ROOT
from tests.support.faults import (
    allow_steps,
    die_after_step,
    same_bits,
    save_when_revived,
    stop_at_the_allowed_step,
)
from tests.support.pipeline import read_lines


class Run(NamedTuple):
    algorithm: str
    engine: str = "transformers"
    lora: bool = False
    ranks: str = ""
    """How two ranks share the model, or nothing for one rank."""
    turns: bool = False
    evaluation: bool = False
    dynamic: bool = False
    submitted: bool = False
    kill: bool = False
    hybrid: bool = False
    """A model with layers other than attention, which takes the plain path on both sides."""
    rewind: bool = False
    """Whether the live run goes back from step 2 to step 1, which is before its first checkpoint."""
    best: bool = False
    """Whether the best model is kept. Like `url`, it is tried only in some pairs."""
    url: bool = False
    """Whether the weights go through `weights.url`."""
    own: bool = False
    """Whether the optimiser is the user's, and the loss and the advantage where the algorithm allows it."""
    objects: bool = False
    """Whether the data and all of the user's code are given as Python objects."""

    def __str__(self):
        return "-".join(name if on is True else on for name, on in self._asdict().items() if on)


# All tie their embeddings.
FAMILY = {"grpo": "llama", "gdpo": "qwen3", "jepo": "gpt2", "priorzero": "gemma3_text"}
HYBRID = {"grpo": "lfm2", "gdpo": "granitemoehybrid", "jepo": "granitemoehybrid", "priorzero": "lfm2"}
STEPS, GROUPS = 4, 3
SUBMITTED = [str(number) for number in range(300, 327, 3)]

CODE = '''
import copy

def by_row(completion_ids, answer, **_):
    """Of three rows, the first has signal, the second earns nothing, and the third always the same."""
    return [
        (1 + sum(ids) % 5 + place / 10, 0, 1)[int(number) % 3]
        for place, (ids, number) in enumerate(zip(completion_ids, answer))
    ]

def opposite(completion_ids, answer, **_):
    return [-2 * reward for reward in by_row(completion_ids, answer)]

def held_out_only(answer, **_):
    return [float(int(number) >= 1000) for number in answer]

class TwoTurns:
    def reset(self):
        self.turn = 0

    def step(self, action):
        self.turn += 1
        return "again", action == "left", self.turn == 2

    def valid_actions(self):
        return ["left", "right", "up"]

    def clone(self):
        return copy.copy(self)
'''


def configure(pipeline, run):
    (pipeline.folder / "mine.py").write_text(CODE)
    pipeline.configure(
        data={"shuffle": False, "submitted": run.submitted},
        rewards=[{"use": "mine.py:by_row"}],
        sampling={"group_size": 4, "max_new_tokens": 48, "temperature": 0.7},
        algorithm={"name": run.algorithm, "max_staleness": 0, "dynamic_sampling": run.dynamic},
        learner={"steps": STEPS, "groups_per_step": GROUPS, "learning_rate": 1e-2, "checkpoint_every": 2},
        generator={"engine": run.engine},
    )
    if run.lora:
        pipeline.configure(model={"lora": {"rank": 4}})
    if run.ranks:
        pipeline.configure(learner={"devices": 2, "sharding": run.ranks})
    if run.turns:
        pipeline.configure(environment={"use": "mine.py:TwoTurns"})
    if run.evaluation:
        evaluation = {"every": 2, "max_prompts": 3, "group_size": 2}
        pipeline.configure(data={"eval": "test.jsonl"}, evaluation=evaluation)
    if run.best:
        pipeline.configure(learner={"keep_best_model": True, "keep_model_every": 2})
    if run.url:
        pipeline.configure(weights={"url": "store"})
    if run.own:
        use_own_code(pipeline, run)

    if run.algorithm == "priorzero":
        search = {"simulations": 8, "compare": ["search"]}
        return pipeline.configure(rewards=[], algorithm={"priorzero": search})
    pipeline.configure(algorithm={"kl_weight": 1e-6})
    if run.turns:
        pipeline.configure(environment={"max_turn_tokens": 8})
    if run.algorithm == "gdpo":  # their sum is constant, so only GDPO finds signal in them
        pipeline.configure(rewards=[{"use": "mine.py:by_row", "weight": 2}, {"use": "mine.py:opposite"}])
    if run.algorithm == "jepo":  # only the hybrid has rewards for dynamic sampling to look at
        pipeline.configure(algorithm={"jepo": {"marker": ":", "hybrid": run.dynamic}})
    if run.evaluation:
        of_one_source = {"use": "mine.py:held_out_only", "sources": ["test.jsonl"]}
        pipeline.configure(rewards=[*pipeline.settings["rewards"], of_one_source])
    return pipeline if run.turns else begin_the_replies(pipeline)


def use_own_code(pipeline, run):
    pipeline.configure(learner={"optimizer": f"{ROOT}/tests/support/own_optimizers.py:Counting"})
    if run.algorithm != "priorzero":
        pipeline.configure(algorithm={"loss": f"{ROOT}/examples/own_rules/sapo.py:sapo"})
    if run.algorithm == "grpo":
        pipeline.configure(algorithm={"advantage": f"{ROOT}/examples/own_rules/opo.py:opo"})
    if run.evaluation:
        pipeline.configure(evaluation={"early_stopping": {"patience": STEPS}})


def give_as_objects(pipeline):
    """As a notebook would. The files are then removed, so that only the run folder has their content."""

    def objects(value):
        if isinstance(value, dict):
            return {key: ["test"] if key == "sources" else objects(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(objects, value))
        file, _, name = str(value).partition(":")
        if file.endswith(".py"):
            exec((pipeline.folder / file).read_text(), namespace := {"__name__": "__main__"})
            return namespace[name]
        return read_lines(pipeline.folder / file) if file.endswith(".jsonl") else value

    with contextlib.chdir(pipeline.folder):
        rollstream.load_config(objects(pipeline.settings))
    shutil.copy(pipeline.run_dir / "config.yaml", pipeline.folder)
    for name in ("mine.py", "train.jsonl", "test.jsonl"):
        (pipeline.folder / name).unlink()


def begin_the_replies(pipeline):
    def row(number):
        turns = [{"role": "user", "content": f"{number}="}, {"role": "assistant", "content": "so"}]
        return json.dumps({"prompt": turns, "answer": str(number)}) + "\n"

    (pipeline.folder / "train.jsonl").write_text("".join(map(row, range(64))))
    return pipeline.configure(data={"continue_final_message": True})


def train(pipeline, run):
    """Run to the end, through the rewind and the kill. Returns the last learner and the generator."""
    generator = pipeline.generator()
    allow_steps(pipeline, 2 if run.rewind else STEPS)
    learner = pipeline.learner(faults=[stop_at_the_allowed_step, *[partial(die_after_step, 3)] * run.kill])
    if run.submitted:  # no step can end before they are in, as there is no reward worker yet
        learner.wait_for(lambda: pipeline.status().get("ledger", {}).get("issued"), "the first tasks")
        rows = [{"prompt": f"{number}=", "answer": number} for number in SUBMITTED]
        rollstream.submit(rows, redis_url=pipeline.env["REDIS_URL"], wait_s=300)
    reward_worker = pipeline.reward_worker()
    generator.wait_for(lambda: generator.events("engine started") or learner.popen.poll() is not None)
    if run.rewind:
        learner.wait_for_event("checkpoint written")
        pipeline.start("rewind", "run", "--to", 1, "learner.learning_rate=0.02").finish()
        allow_steps(pipeline, STEPS)
    if run.kill:
        learner.finish(-signal.SIGKILL)
        learner = pipeline.learner(faults=[save_when_revived])
    learner.finish(), generator.finish(), reward_worker.finish()
    if run.kill:
        (resumed,) = learner.events("resumed")
        assert (resumed["checkpoint"], resumed["replayed_steps"]) == (2, 1)
        assert same_bits(pipeline.folder / "at-death.safetensors", pipeline.folder / "revived.safetensors")
    return learner, generator


def check_sampling(pipeline, run):
    metrics, samples = pipeline.metrics(), pipeline.samples()
    assert [(m["step"], m["batch/groups"]) for m in metrics] == [(n + 1, GROUPS) for n in range(STEPS)]
    rate = pipeline.settings["learner"]["learning_rate"]
    assert [m["learning_rate"] for m in metrics] == [rate] + [2e-2 if run.rewind else rate] * (STEPS - 1)
    assert all(m["grad_norm"] > 0 and m["sample/staleness_max"] == 0 for m in metrics)
    assert all(versions == [s["step"] - 1] for s in samples for versions in s["versions"])
    assert max(m["sampling/sampling_logp_difference/mean"] for m in metrics) < 1e-4
    if run.algorithm != "priorzero":
        assert metrics[0]["kl"] < 1e-6 < metrics[-1]["kl"], "the reference is the starting model"


def check_model(pipeline, run):
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder / "model")
        for folder in (pipeline.folder, pipeline.run_dir)
    )
    tokens = torch.arange(2, 22)[None]
    moved = before(tokens).logits.log_softmax(-1) - after(tokens).logits.log_softmax(-1)
    assert moved.abs().mean() > 0.02, "so small a change would hide a sampler that keeps old weights"
    assert before.get_input_embeddings().weight.equal(after.get_input_embeddings().weight) == run.lora
    for name in ("adapter_model.safetensors", "tokenizer.json", "README.md"):
        assert (pipeline.run_dir / "adapter" / name).exists() == run.lora
    assert len({file.stat().st_mode for file in (pipeline.run_dir / "model").rglob("*.*")}) == 1


def check_evaluation(pipeline, run):
    results = pipeline.summary()["evaluation"]
    if run.best:
        del results["best"]
    assert set(results) == ({"before", "after"} if run.evaluation else set())
    for label, result in results.items():
        version = 0 if label == "before" else STEPS
        assert result["eval/test/version_min"] == result["eval/test/version_max"] == version
        assert (result["eval/test/prompts"], result["eval/test/failed_prompts"]) == (3, 0)
        assert ("eval/test/jepo/reference_tokens" in result) == (run.algorithm == "jepo")
        assert ("eval/test/search/reward" in result) == (run.algorithm == "priorzero")
        if run.algorithm != "priorzero":
            assert [value for key, value in result.items() if "held_out_only" in key][:1] == [1]
            assert {r for s in pipeline.samples() for r in s["rewards"]["held_out_only"]} == {None}
