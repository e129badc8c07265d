"""Real runs with teachers: on both engines, dying and joining, and with the features of other runs."""

import asyncio
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from learner.flow.ledger import Arrived
from learner.storage.journal import Journal
from tests.support.data_files import write_rows
from tests.support.faults import (
    allow_steps,
    die_after_step,
    same_bits,
    save_when_revived,
    stop_at_the_allowed_step,
)
from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model
from tests.support.monitoring import undocumented, warnings_of
from tests.support.pairs import CODE
from tests.support.seams import instead


def make_teacher(pipeline, name, seed=1, favourite=None, **options):
    """A random model with sharp opinions, saved in shards as large ones are."""
    base = {"chat": False, "alphabet": DIGITS_AND_LETTERS, "tie_word_embeddings": not favourite} | options
    folder = make_tiny_model(pipeline.folder / name, "qwen3", seed=seed, initializer_range=0.2, **base)
    model = AutoModelForCausalLM.from_pretrained(folder)
    if favourite:  # One dimension of every embedding is large, and the head reads it as this token.
        model.get_input_embeddings().weight.data[:, 0] = 30
        model.get_output_embeddings().weight.data[favourite, 0] = 0.8
    model.save_pretrained(shards := pipeline.folder / f"{name}-shards", max_shard_size="150KB")
    AutoTokenizer.from_pretrained(folder).save_pretrained(shards)
    assert len(list(shards.glob("*.safetensors"))) > 1
    return str(shards)


def check_journal(pipeline, teacher_of):
    """Every journalled token has its teacher's own log-prob. Returns how many segments were compared."""
    models, count = {}, 0
    for event in Journal(pipeline.run_dir / "journal").events(since=0):
        if isinstance(event, Arrived) and (folder := teacher_of(task := event.scored.group.task)):
            model = models.get(folder) or models.setdefault(
                folder, AutoModelForCausalLM.from_pretrained(folder)
            )
            for segment in (s for completion in event.scored.group.completions for s in completion.segments):
                hinted = task.prompt.teaching.hinted
                prompt = task.prompt_of(segment) if hinted is None else hinted
                ids, mask = torch.tensor([*prompt, *segment.token_ids]).long(), segment.arrays["loss_mask"]
                logps = (
                    model(ids[None, :-1])
                    .logits[0]
                    .log_softmax(-1)
                    .gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
                )
                assert segment.arrays["teacher_logps"][mask] == pytest.approx(logps[mask].tolist(), abs=1e-3)
                count += 1
    assert undocumented({key for line in pipeline.metrics() for key in line}, "Metrics") == []
    return count


def finish_after_a_kill(pipeline, learner):
    learner.finish(-signal.SIGKILL)
    revived = pipeline.learner(faults=[save_when_revived]).finish()
    assert revived.events("resumed")[0]["replayed_steps"] > 0
    assert same_bits(pipeline.folder / "at-death.safetensors", pipeline.folder / "revived.safetensors")


def hold_groups_after(count):
    @instead("teacher.grade")
    async def _(grade, *arguments, seen=[]):  # noqa: B006
        seen.append(None)
        if len(seen) > count:
            await asyncio.Event().wait()
        return await grade(*arguments)


def test_a_teacher_dies_a_second_joins_and_the_learner_is_killed_yet_each_prompt_is_trained_once(pipeline):
    teacher = make_teacher(pipeline, "teacher", favourite=9)
    pipeline.configure(
        rewards=[], algorithm={"name": "distill"}, teacher={"name": teacher, "engine": "transformers"}
    )
    pipeline.configure(run={"worker_timeout_s": 4}, learner={"steps": None}, data={"eval": "test.jsonl"})
    pipeline.generator(), pipeline.reward_worker()
    first = pipeline.start("teacher", faults=[partial(hold_groups_after, 8 + 20)])
    learner = pipeline.learner(faults=[partial(die_after_step, 10)])
    first.wait_for_event("task taken", 8 + 20 + 2)
    first.kill()
    alert = learner.wait_for(lambda: warnings_of(pipeline).get("no_teacher"), "the warning")
    assert alert["text"] == f"no live teacher for {teacher}, so the learner waits"
    assert pipeline.status()["step"] <= 5 and pipeline.status()["ledger"]["dropped"] == {}

    second = pipeline.start("teacher")
    finish_after_a_kill(pipeline, learner)
    assert len(second.finish().events("teacher loaded")) == 1, "it outlasts the learner's restart"
    taken, taught = (
        {event["task_id"] for event in first.events(name)} for name in ("task taken", "task taught")
    )
    assert len(taken - taught) == 2 and taken - taught < {e["task_id"] for e in second.events("task taught")}
    assert sorted(int(sample["answer"]) for sample in pipeline.samples()) == list(range(64))
    assert pipeline.summary()["ledger"] == {"issued": 64, "trained": 64, "dropped": {}, "in_flight": 0}
    assert check_journal(pipeline, lambda _: teacher) == 64 * 8
    before, after = (
        pipeline.summary()["evaluation"][label]["eval/test/distill/kl"] for label in ("before", "after")
    )
    assert after < before / 2 and "reward" not in pipeline.metrics()[0]


def test_rollstream_run_starts_each_sources_teacher_beside_rewards_examples_lora_and_top_k(project):
    shared, own = make_teacher(project, "shared"), make_teacher(project, "own", seed=2)
    write_rows(project.folder / "hinted.jsonl", [{"prompt": f"{n}=", "work": "seven"} for n in range(8)])
    hint = {"hint_column": "work", "hint_template": "{hint}:{prompt}"}
    sources = [
        {"path": "train.jsonl"},
        {"path": "hinted.jsonl", "teacher": {"name": own, **hint}},
        {"path": "test.jsonl", "supervised": True},
    ]
    project.configure(data={"train": [each | {"weight": 1} for each in sources]}, model={"lora": {"rank": 4}})
    project.configure(
        teacher={"name": shared, "weight": 0.5, "engine": "transformers"}, sampling={"top_k": 10}
    )
    run = project.configure(learner={"steps": 3}).run()
    assert sorted(event["model"] for event in run.events("teacher loaded")) == sorted([shared, own])
    teachers = {"train": shared, "hinted": own}
    assert (
        check_journal(
            project, lambda task: teachers.get(task.prompt.origin.rpartition("/")[2].partition(".")[0])
        )
        == 8 * 8
    )
    assert all(word in run.stdout for word in ("reward", "distill/kl", "sft/loss"))


@pytest.mark.vllm
def test_a_teacher_on_vllm_grades_episodes_across_a_rewind(pipeline, tiny_model):
    teacher = make_teacher(pipeline, "teacher", chat=True, alphabet=None)
    (pipeline.folder / "mine.py").write_text(CODE)
    environment = {"use": "mine.py:TwoTurns", "max_turn_tokens": 6}
    pipeline.configure(model={"name": str(tiny_model)}, environment=environment, rewards=[])
    pipeline.configure(algorithm={"name": "distill"}, teacher={"name": teacher, "engine": "vllm"})
    pipeline.configure(
        sampling={"group_size": 2, "max_new_tokens": 48}, learner={"steps": 3, "groups_per_step": 2}
    )
    worker, *_ = pipeline.start("teacher", forked=False), pipeline.generator(), pipeline.reward_worker()
    allow_steps(pipeline, 2)
    learner = pipeline.learner(faults=[stop_at_the_allowed_step])
    worker.wait_for(lambda: learner.events("step")[1:], "two steps")
    pipeline.start("rewind", "run", "--to", 1, "teacher.weight=0.5").finish()
    allow_steps(pipeline, 3)
    learner.finish()
    assert [event["engine"] for event in worker.finish().events("engine started")] == ["vllm"]
    assert check_journal(pipeline, lambda _: teacher) >= 3 * 2 * 2
    assert [line["episodes/mean_turns"] for line in pipeline.metrics()] == [2] * 3


def test_the_student_teaches_itself_on_sharded_ranks_and_replays_after_a_kill(pipeline):
    write_rows(pipeline.folder / "train.jsonl", [{"prompt": f"{n}=", "work": "777"} for n in range(20)])
    pipeline.configure(teacher={"hint_column": "work", "hint_template": "{prompt} {hint}"}, rewards=[])
    pipeline.configure(algorithm={"name": "distill", "updates_per_step": 2}, sampling={"temperature": 0.8})
    pipeline.configure(learner={"steps": 3, "devices": 2, "sharding": "fsdp"})
    unneeded, *_ = pipeline.start("teacher"), pipeline.generator(), pipeline.reward_worker()
    finish_after_a_kill(pipeline, pipeline.learner(faults=[partial(die_after_step, 2)]))
    assert unneeded.finish().events("the run needs no teacher")
    assert all(line["distill/kl"] and line["grad_norm"] > 0 for line in pipeline.metrics())


def test_another_vocabulary_is_refused_before_any_weights_are_loaded(pipeline, tiny_model):
    pipeline.configure(algorithm={"name": "distill"}, teacher={"name": str(tiny_model)})
    for process in (pipeline.start("check", "config.yaml"), pipeline.learner()):
        assert "has another vocabulary than the student" in process.finish(2).stderr
        assert not process.events("model loaded")
