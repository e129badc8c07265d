"""Supervised fine-tuning: the cross-entropy of the assistant's tokens, over all examples of an update.

    L_sft = −(1 / N) · Σ over those N tokens  log π(token | what precedes it)

Mixed into another algorithm, with s the share of the update's groups that are examples:

    L = (1 − s)·L_sampled + s·supervised_weight·L_sft
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common.messages import Scored, Task
from learner.policy.interface import Loss, TokenSequence, Trainable

from ..base import HeldOutScores, TrainingGroup, Update
from ..grpo import GRPO
from ..metrics import finite


@dataclass(frozen=True, kw_only=True)
class ExampleSequence(TokenSequence):
    share: float
    """The share of its update's groups that are examples."""


def _sequences(task: Task, share: float = 1) -> list[ExampleSequence]:
    return [
        ExampleSequence(
            task.prompt_of(each),
            each.token_ids,
            each.arrays["loss_mask"],
            1.0,
            images=task.images_of(each),
            share=share,
        )
        for each in task.prompt.example
    ]


def _sampled(groups: Sequence[TrainingGroup]) -> list[TrainingGroup]:
    return [group for group in groups if not group.scored.group.task.is_example]


class MixedObjective:
    """`sampled` is the other algorithm's loss, on the sequences that are no examples."""

    def __init__(self, sequences: Sequence[TokenSequence], sampled: Loss | None, weight: float) -> None:
        examples = {i: each for i, each in enumerate(sequences) if isinstance(each, ExampleSequence)}
        others = (i for i in range(len(sequences)) if i not in examples)
        self.sampled, self.examples = sampled, list(examples)
        self.places = {index: place for place, index in enumerate(others)}
        """From the index of a sampled sequence to its place among those."""
        self._sizes = [sequence.output_size for sequence in sequences]
        self._share = next((each.share for each in examples.values()), 0)
        self._factor = self._share * weight / max(sum(self._sizes[i] for i in examples), 1)

    def __call__(self, indexes: list[int], logps: Tensor, entropy: Tensor) -> Tensor:
        sizes = torch.tensor([self._sizes[i] for i in indexes])
        sampled = torch.tensor([i in self.places for i in indexes]).repeat_interleave(sizes).to(logps.device)
        loss = -self._factor * logps[~sampled].sum()
        if self.sampled and (places := [self.places[i] for i in indexes if i in self.places]):
            loss = loss + (1 - self._share) * self.sampled(places, logps[sampled], entropy[sampled])
        return loss


class WithExamples(GRPO):
    """Trains the examples of a batch, and leaves its other groups to the class that it is combined with."""

    def prepare(self, groups: Sequence[TrainingGroup]) -> None:
        if sampled := _sampled(groups):
            super().prepare(sampled)

    def before_update(self, policy: Trainable, groups: Sequence[TrainingGroup]) -> None:
        super().before_update(policy, _sampled(groups))
        examples = [group for group in groups if group.scored.group.task.is_example]
        for group in examples:
            group.sequences = _sequences(group.scored.group.task, len(examples) / len(groups))
            group.advantages = [self.settings.supervised_weight]

    def objective(self, policy: Trainable, sequences: Sequence[Any]) -> Any:
        others = [sequence for sequence in sequences if not isinstance(sequence, ExampleSequence)]
        sampled = super().objective(policy, others) if others else None
        return MixedObjective(sequences, sampled, self.settings.supervised_weight)

    def step_metrics(self, groups: Sequence[TrainingGroup], updates: Sequence[Update]) -> dict[str, float]:
        of_sampled, of_examples, losses = [], [], []
        for objective, outputs, grad_norm in updates:
            if objective.places:
                of_sampled.append(
                    Update(objective.sampled, [outputs[i] for i in objective.places], grad_norm)
                )
            of_examples += [outputs[i] for i in objective.examples]
            if math.isfinite(grad_norm):
                logps, entropy = (torch.cat(column) for column in zip(*outputs, strict=True))
                losses.append(float(objective(list(range(len(outputs))), logps, entropy)))
        metrics = super().step_metrics(_sampled(groups), of_sampled)
        metrics |= {"loss": fmean(losses) if losses else math.nan}
        metrics["sft/examples"] = len(groups) - len(_sampled(groups))
        metrics["batch/samples_per_step"] += metrics["sft/examples"]
        if of_examples:
            logps, entropy = (torch.cat(column).double() for column in zip(*of_examples, strict=True))
            metrics |= {"sft/loss": -float(logps.mean()), "sft/entropy": float(entropy.mean())}
            metrics["sft/tokens"] = len(logps)
            metrics["batch/trained_tokens_per_step"] += len(logps)
        return metrics

    def has_signal(self, scored: Scored) -> bool:
        return scored.group.task.is_example or super().has_signal(scored)

    def sample_metrics(self, groups: Sequence[Scored]) -> dict[str, float]:
        return super().sample_metrics([scored for scored in groups if not scored.group.task.is_example])


class SFT(WithExamples):
    """Every row is an example."""

    def score_held_out(self, policy: Trainable, groups: Sequence[Scored]) -> HeldOutScores:
        sequences = [_sequences(scored.group.task) for scored in groups]
        if not (every := [sequence for own in sequences for sequence in own]):
            return super().score_held_out(policy, groups)
        scores = policy.score(every)
        remaining = iter(scores)
        by_row = [
            [-float(torch.cat([next(remaining) for _ in own]).mean())] if own else [] for own in sequences
        ]
        logps = torch.cat(scores).double()
        return HeldOutScores(finite({"sft/loss": -float(logps.mean()), "sft/tokens": len(logps)}), by_row)
