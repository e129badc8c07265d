"""The curriculum in real runs: a kill, a rewind, a resume with other settings, and the pass rates."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from common.messages import encode
from learner.rewind.folder import latest_ledger
from learner.storage.journal import Journal
from tests.support.faults import die_after_step, same_bits, save_when_revived
from tests.support.monitoring import undocumented
from tests.support.pipeline import read_lines
from tests.support.repeatable import lockstep, seeded_sampling
from tests.support.seams import after, before

REWARD = '''
def by_row(completion_ids, answer, **_):
    """Of five rows, one has signal, two are always solved, and two never."""
    return [
        (sum(ids) % 7 / 7 + place / 100, 1, 1, 0, 0)[int(number) % 5]
        for place, (ids, number) in enumerate(zip(completion_ids, answer))
    ]

def every_other(answer, **_):
    return [(place % 2, 1, None, 0)[int(number) % 4] for place, number in enumerate(answer)]
'''
POOLS = [f"curriculum/{pool}" for pool in ("new", "active", "easy", "hard")]


def keep_the_pools():
    """Those in the learner's memory, after each step and after a recovery."""

    def write(name, loop):
        with loop.state.changed:
            Path(f"{name}.marks").write_bytes(loop.state.ledger.pools.marks)

    after("loop.step")(lambda loop, *_: write("at-death", loop))
    before("loop.run")(lambda loop: write("revived", loop))


def ledger_of(pipeline):
    return latest_ledger(Journal(pipeline.run_dir / "journal"))


def outcome(pipeline):
    lines = [{k: v for k, v in line.items() if k.startswith("curriculum/")} for line in pipeline.metrics()]
    for line in lines:
        del line["curriculum/passes"]  # like `epoch`, it counts what has been sent out so far
    origins = [sample["origin"] for sample in pipeline.samples()]
    return lines, origins, encode(ledger_of(pipeline).pools)


def test_a_killed_run_ends_with_the_weights_and_pools_of_an_unbroken_one_and_can_be_rewound(pipeline):
    (pipeline.folder / "mine.py").write_text(REWARD)
    pipeline.write_rows("train.jsonl", range(30))
    pipeline.configure(
        data={"curriculum": {}},
        rewards=[{"use": "mine.py:by_row"}],
        sampling={"group_size": 4},
        algorithm={"max_staleness": 1},
        learner={"steps": 20, "checkpoint_every": 6, "keep_checkpoints": 4},
        guard={},
    ).train(repeatable=True)
    unbroken, metrics = outcome(pipeline), pipeline.metrics()
    assert [metrics[-1][pool] for pool in POOLS] == [0, 6, 12, 12]
    assert all(any(line[f"curriculum/{kind}_ratio"] for line in metrics) for kind in ("repeat", "retry"))
    assert undocumented({key for line in metrics for key in line}, "Metrics") == []
    assert pipeline.summary()["pools"] == {"new": 0, "active": 6, "easy": 12, "hard": 12}
    folder = shutil.move(pipeline.run_dir, pipeline.folder / "unbroken")

    workers = pipeline.reward_worker(), pipeline.generator(faults=[seeded_sampling])
    pipeline.learner(faults=[lockstep, keep_the_pools, partial(die_after_step, 9)]).finish(-signal.SIGKILL)
    at_death = (pipeline.folder / "at-death.marks").read_bytes()
    learner = pipeline.learner(faults=[lockstep, keep_the_pools, save_when_revived]).finish()
    (resumed,) = learner.events("resumed")
    assert (resumed["checkpoint"], resumed["replayed_steps"]) == (6, 3)
    assert same_bits(pipeline.folder / "at-death.safetensors", pipeline.folder / "revived.safetensors")
    assert (pipeline.folder / "revived.marks").read_bytes() == at_death and any(at_death)
    assert outcome(pipeline) == unbroken
    assert same_bits(pipeline.run_dir / "model/model.safetensors", folder / "model/model.safetensors")
    for worker in workers:
        worker.finish()

    pipeline.start("rewind", "run", "--to", 9, "--no-run").finish()
    assert ledger_of(pipeline).pools.marks == at_death

    pipeline.train("data.curriculum=null", "learner.steps=12")
    assert [POOLS[0] in line for line in pipeline.metrics()] == [True] * 9 + [False] * 3
    assert not ledger_of(pipeline).pools.marks and "pools" not in pipeline.summary()


def test_eval_writes_each_prompts_pass_rate(project):
    (project.folder / "mine.py").write_text(REWARD)
    project.write_rows("more.jsonl", range(2000, 2004))
    project.configure(
        data={
            "curriculum": {},
            "eval": {"all": "more.jsonl", "cut": {"path": "test.jsonl", "max_prompts": 2}},
        },
        rewards=[{"use": "mine.py:every_other", "weight": 2}],
        evaluation={"group_size": 4},
    )
    command = project.start("eval", "config.yaml", "--json", "--pass-rates", "rates.jsonl").finish()
    lines = read_lines(project.folder / "rates.jsonl")
    assert lines[0] == {
        **{"set": "all", "origin": "more.jsonl:1", "prompt": "2000=", "answer": "2000"},
        **{"pass_rate": 0.5, "right": 2, "scored": 4, "reward": 1},
    }
    assert [line["pass_rate"] for line in lines[:4]] == [0.5, 1, None, 0]
    assert [line["set"] for line in lines] == ["all"] * 4 + ["cut"] * 2
    assert json.loads(command.stdout)["all"]["pass@1"] == 0.5
    assert "Of cut, it has 2 prompts" in command.stderr and "Of all" not in command.stderr


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("nowhere/rates.jsonl", "a folder that exists"),
        (".", "must name a file"),
        ("train.jsonl", "data files"),
    ],
)
def test_a_file_that_cannot_take_the_pass_rates_is_refused_first(project, file, message):
    command = project.configure(data={"eval": "test.jsonl"}).start(
        "eval", "config.yaml", "--pass-rates", file
    )
    assert message in command.finish(2).stderr and not command.events()
