"""A run that has stopped learning says so, stops, and keeps a way back."""

import errno
import itertools
import os
import re
import shlex
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.faults import parameters_of
from tests.support.monitoring import undocumented, warnings_of
from tests.support.repeatable import lockstep, seeded_sampling
from tests.support.seams import after, before, skip


def spoiled_gradient(value, good_updates=0):
    updates = itertools.count()

    @before("policy.update")
    def _(policy, *_):
        if next(updates) >= good_updates:
            for parameter in parameters_of(policy):
                parameter.grad.fill_(value)


def as_an_earlier_release():
    """It does not notice ruined weights, and writes them into a checkpoint."""
    skip("stalls.check_new_weights")

    @after("loop.step")
    def _(loop, *_):
        loop.checkpoints.write()
        os._exit(9)


def checkpoints_fail_while_the_file_exists():
    @before("policy.save")
    def _(*_):
        if Path("full").exists():
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def trained(pipeline):
    """Ten healthy steps, and workers that wait for more."""
    pipeline.configure(data={"epochs": 100}, learner={"steps": 10, "checkpoint_every": 5}).train(
        repeatable=True
    )
    pipeline.configure(learner={"steps": 40})
    pipeline.reward_worker(), pipeline.generator(faults=[seeded_sampling])
    return pipeline


def checkpoints(project):
    return sorted(int(path.name[5:]) for path in (project.run_dir / "checkpoints").iterdir())


def failure(project, learner):
    error = learner.finish(1).stderr.partition("\nError: ")[2].strip()
    assert (project.status()["phase"], project.status()["error"]) == ("failed", error)
    assert not project.summary()["finished"]
    return error


def way_back(error, step=10):
    program, command, *arguments = shlex.split(re.search(rf"To go back to step {step}, run `(.+)`", error)[1])
    assert (program, command, arguments[1:3]) == ("rollstream", "rewind", ["--to", str(step)])
    return arguments


def test_weights_that_blow_up_reach_no_file_and_no_generator(trained):
    for settings in (["1e5"], ["1e30"], ["3e37", "learner.weight_decay=100"]):
        learner = trained.learner(f"learner.learning_rate={settings[0]}", *settings[1:])
        error = failure(trained, learner)
        assert error.startswith("Step 11 ruined the weights")
        assert checkpoints(trained) == [5, 10] and len(trained.metrics()) == 10
    generator = trained.processes[-4]
    assert generator.popen.poll() is None and not generator.events("weights swapped")

    trained.start("rewind", *way_back(error), "--no-run").finish()
    trained.learner("learner.steps=12", "learner.learning_rate=3e37", "learner.weight_decay=100").finish()
    later = trained.metrics()[10:]
    assert [(line["learning_rate"], line["grad_norm"] > 0) for line in later] == [(3e-3, True)] * 2
    assert all(
        each.isfinite().all() for each in load_file(trained.run_dir / "model/model.safetensors").values()
    )


def test_an_adapter_that_blows_up_on_sharded_ranks_ends_the_run_too(pipeline):
    pipeline.configure(model={"lora": {"rank": 2}}, rewards=[{"use": "rewards.py:noise"}])
    pipeline.reward_worker(), pipeline.generator()
    learner = pipeline.learner("learner.devices=2", "learner.sharding=fsdp", "learner.learning_rate=1e30")
    assert "Step 1 ruined the weights" in learner.finish(1).stderr
    assert pipeline.status()["phase"] == "failed" and not pipeline.metrics()


def test_a_resume_of_weights_that_are_ruined_already_names_the_last_sound_checkpoint(trained):
    ruinous = ["learner.learning_rate=3e37", "learner.weight_decay=100"]
    trained.learner(*ruinous, faults=[as_an_earlier_release]).finish(9)
    error = failure(trained, trained.learner(*ruinous))
    assert error.startswith("The weights of step 11 are ruined")
    assert way_back(error)[-2:] == ["learner.learning_rate=0.003", "learner.weight_decay=0"]


def test_steps_without_a_gradient_end_the_run_and_spare_its_last_healthy_checkpoint(trained):
    trained.configure(rewards=[{"use": "rewards.py:noise"}], learner={"keep_checkpoints": 2})
    # One good step does not prove the checkpoint of step 10, since older weights sampled it.
    fault = partial(spoiled_gradient, float("nan"), good_updates=1)
    error = failure(trained, trained.learner(faults=[fault]))
    assert error.startswith(
        "The run has learned nothing in its last 20 steps: the gradient was not finite."
    ) and way_back(error, 5)
    assert checkpoints(trained) == [5, 10, 25, 30] and len(trained.metrics()) == 31
    expected = {"stalled", "skipped_updates"}
    assert expected <= warnings_of(trained).keys() and not undocumented(expected, "Warnings")

    # A supervisor's restart does not begin the count again, but a mended run goes on.
    again = trained.learner("algorithm.max_staleness=1", faults=[partial(spoiled_gradient, 0)])
    assert "its last 23 steps: the gradient was 0." in failure(trained, again)
    trained.learner().finish()
    assert "stalled" not in warnings_of(trained) and checkpoints(trained) == [35, 40]


@pytest.mark.parametrize("kl_weight", [0, 0.01])
def test_the_way_back_leads_to_before_a_ruin_that_stale_groups_hide(trained, kl_weight):
    (trained.folder / "variety.py").write_text("def variety(solution_str): return len(set(solution_str)) / 8")
    trained.configure(rewards=[{"use": "variety.py:variety"}])
    settings = ["learning_rate=10", "checkpoint_every=2", "steps=60"]
    learner = trained.learner(
        *(f"learner.{each}" for each in settings), f"algorithm.kl_weight={kl_weight}", faults=[lockstep]
    )
    step = int(re.search(r"To go back to step (\d+)", failure(trained, learner))[1])
    assert step <= 10 and step in checkpoints(trained)


def test_a_solved_task_is_no_stall_but_a_reward_that_never_varies_is(pipeline):
    with (pipeline.folder / "rewards.py").open("a") as file:
        file.write("\ndef solved(completions, trainer_state, **_):\n")
        file.write("    return [1.0 if trainer_state.global_step else DICE.random() for _ in completions]\n")
    pipeline.configure(run={"max_stalled_steps": 3}, algorithm={"max_staleness": 0})
    pipeline.train("rewards.0.use=rewards.py:solved", "run.dir=solved")

    pipeline.reward_worker(), pipeline.generator()
    error = failure(
        pipeline, pipeline.learner("rewards.0.use=rewards.py:constant", "algorithm.kl_weight=0.1")
    )
    assert "last 3 steps: no group's rewards differed" in error and "No step has had a gradient yet" in error
    pipeline.learner("rewards.0.use=rewards.py:constant", "run.max_stalled_steps=null").finish()
    assert "stalled" in warnings_of(pipeline)


def test_a_failed_checkpoint_is_a_warning_until_one_is_written(pipeline):
    pipeline.configure(rewards=[{"use": "rewards.py:noise"}], data={"epochs": 10**6})
    pipeline.configure(learner={"steps": 10**6, "checkpoint_every": 2})
    pipeline.reward_worker(), pipeline.generator()
    learner = pipeline.learner(faults=[checkpoints_fail_while_the_file_exists])
    learner.wait_for_event("checkpoint written")
    (pipeline.folder / "full").touch()
    learner.wait_for(lambda: "checkpoint_failed" in warnings_of(pipeline))
    assert "could not be written ([Errno 28] No space left" in pipeline.start("status", "run").finish().stdout
    assert not undocumented(["checkpoint_failed"], "Warnings")
    (pipeline.folder / "full").unlink()
    learner.wait_for(lambda: "checkpoint_failed" not in warnings_of(pipeline))
