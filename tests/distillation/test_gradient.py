"""The expected gradient of distillation, enumerated over every completion of a bigram student."""

from itertools import product

import numpy as np
import pytest
import torch

from common.config import Config
from common.messages import Completion
from common.sampling import KEPT_IDS
from common.teaching import TEACHER_LOGPS, Teaching
from learner.algorithms import make_algorithm
from learner.policy.model_info import ModelInfo
from learner.trainer import train_step
from tests.support.toy_policy import EOS, ToyPolicy, assert_near, scored

pytestmark = pytest.mark.quick

SIZE = 4
STUDENT, TEACHER, NOISE = torch.randn(
    3, SIZE, SIZE, generator=torch.Generator().manual_seed(1), dtype=torch.float64
)


def rule(teacher=None, **algorithm):
    values = {"model": {"name": "toy"}, "data": {"train": "a.jsonl"}, "rewards": [{"use": "r"}]}
    teacher = {"name": "big"} if teacher is None else teacher
    config = Config.model_validate(
        values | {"teacher": teacher or None, "algorithm": {"name": "distill"} | algorithm}
    )
    return make_algorithm(config, ModelInfo(None, None, [EOS], None))


def as_sampled(logits, temperature, kept):
    logits = logits / temperature
    return (
        logits if kept is None else logits + torch.full_like(logits, -1e9).scatter(1, kept, 0)
    ).log_softmax(-1)


def group_of(
    sequences, sampler, *, kept=None, rewards=None, teaching=None, teacher=TEACHER, mask=True, **task
):
    completions = []
    for ids in sequences:
        before = [0, *ids[:-1]]
        arrays = (
            {} if teaching else {TEACHER_LOGPS: teacher.log_softmax(-1)[before, list(ids)].float().numpy()}
        )
        arrays |= {} if kept is None else {KEPT_IDS: kept[before].int().numpy()}
        completions.append(
            Completion.of(ids, sampler[before, list(ids)], [(0, len(ids))], "stop", mask, **arrays)
        )
    group = scored(rewards or [0.0] * len(completions), completions, **task)
    task = group.group.task
    prompt = task.prompt.model_copy(update={"teaching": teaching or Teaching(teacher="big")})
    task = task.model_copy(update={"prompt": prompt})
    return group.model_copy(update={"group": group.group.model_copy(update={"task": task})})


def step(algorithm, *groups):
    policy = ToyPolicy(SIZE, logits=STUDENT, rows_per_pass=1)
    result = train_step(algorithm, policy, groups, 0, 0.0)
    return policy.gradients[0], result, policy


@pytest.mark.parametrize(
    ("temperature", "top_k", "drift", "algorithm"),
    [
        (1, 0, 0, {}),
        (0.6, 0, 0, {}),
        (1, 3, 0, {}),
        (1.4, 2, 0, {}),
        (1, 0, 0.1, {}),
        (0.8, 3, 0.05, {}),
        (1, 0, 0.15, {"loss": "ppo"}),
        (1, 0, 0.3, {"loss": "cispo"}),
    ],
)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_its_expectation_is_the_gradient_of_the_reverse_kl_at_each_position(
    temperature, top_k, drift, algorithm, position
):
    stale = STUDENT + drift * NOISE
    kept = stale.topk(top_k).indices if top_k else None
    sampler = as_sampled(stale, temperature, kept)
    distill, mask = rule(**algorithm), np.arange(3) == position

    expected_gradient, contexts, mean_kl = (
        torch.zeros_like(STUDENT),
        torch.zeros(SIZE, dtype=torch.float64),
        0,
    )
    for ids in product(range(SIZE), repeat=3):
        if chance := float(sampler[[0, *ids[:-1]], list(ids)].sum().exp()):
            gradient, result, _ = step(
                distill, group_of([ids], sampler, kept=kept, mask=mask, temperature=temperature)
            )
            expected_gradient += chance * gradient
            mean_kl += chance * result.metrics["distill/kl"]
            contexts[(0, *ids)[position]] += chance

    logits = STUDENT.clone().requires_grad_()
    student, teacher = (as_sampled(each, temperature, kept) for each in (logits, TEACHER))
    kl = contexts @ (student.exp() * (student - teacher)).sum(-1)
    (exact,) = torch.autograd.grad(kl, logits)
    assert exact.norm() > 0.01
    assert_near(expected_gradient, exact, 1e-6)
    if (temperature, top_k, drift) == (1, 0, 0):
        assert_near(mean_kl, kl, 1e-6)


def test_a_student_that_equals_its_teacher_stays_at_any_temperature_and_top_k():
    kept = STUDENT.topk(2).indices
    first = int(kept[0, 1])
    group = group_of(
        [(first, int(kept[first, 0]))],
        as_sampled(STUDENT, 0.5, kept),
        kept=kept,
        teacher=STUDENT,
        temperature=0.5,
    )
    gradient, result, _ = step(rule(), group)
    assert_near([gradient.norm(), result.metrics["distill/kl"]], [0, 0], 1e-6)


@pytest.mark.parametrize("name", ["grpo", "gdpo"])
def test_the_term_is_added_to_the_advantage_of_rewards_and_a_source_may_have_no_teacher(name):
    sampler = STUDENT.log_softmax(-1)
    group = group_of([(2, 3), (3, 1)], sampler, rewards=[1.0, 0.0])
    of_rewards, rewarded, _ = step(rule({}, name=name), group)
    of_teacher, taught, policy = step(rule(), group)
    assert not policy.scored, "at temperature 1, the training pass is the only one"
    both = rule({"name": "big", "weight": 0.25}, name=name)
    gradient, result, _ = step(both, group)
    assert_near(gradient, of_rewards + 0.25 * of_teacher, 1e-7)
    assert_near(result.advantages, torch.tensor(rewarded.advantages) + 0.25 * torch.tensor(taught.advantages))

    untaught = scored(
        [1.0, 0.0], [Completion.of(ids, [-1, -1], [(0, 2)], "stop") for ids in ((2, 2), (3, 3))]
    )
    gradient, result, _ = step(both, group, untaught)
    assert_near(gradient, step(rule({}, name=name), group, untaught)[0] + 0.25 * of_teacher / 2, 1e-7)
    assert_near(result.metrics["distill/kl"], taught.metrics["distill/kl"])


def test_the_student_teaches_itself_after_the_hint():
    """A bigram model reads only the hint's last token, and so only its first token is graded differently."""
    logps, teaching = STUDENT.log_softmax(-1), Teaching(teacher="", hinted=[0, 3])
    group = group_of([(2, 1)], logps, teaching=teaching)
    own = rule({"hint_column": "work"})
    gradient, result, policy = step(own, group)
    gap = logps[0, 2] - logps[3, 2]
    exact = torch.zeros_like(STUDENT)
    exact[0] = gap / 2 * (torch.eye(SIZE)[2] - logps[0].exp())
    assert_near(gradient, exact, 1e-6)
    assert_near(result.metrics["distill/kl"], gap / 2)
    assert_near(own.score_held_out(policy, [group]).metrics["distill/kl"], gap / 2)
