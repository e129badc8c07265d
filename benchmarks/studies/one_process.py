"""A run with a fixed lag, in one process: the learner's own step, with no Redis and no workers.

It is several times faster than `harness.py` on a tiny model, and a seed fixes its result. It needs prompts of
equal length, and reward functions that take `completions` and `answer`.
"""

from collections import deque
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from common.config import Config
from common.messages import Completion, Group, Prompt, Scored, Scores, Task
from common.sampling import TOP_IDS, TOP_LOGPS
from learner.algorithms.corrections import effective_size
from learner.data.held_out import read_held_out
from learner.data.training import TrainingData
from learner.policy.interface import TokenSequence
from learner.policy.model_info import load_model_info
from learner.trainer import Trainer, train_step
from rollstream import load_config

from . import digit_rewards


class Sampler:
    def __init__(self, config: Config, trainer: Trainer, tokenizer: Any) -> None:
        self._config, self._trainer, self._tokenizer = config, trainer, tokenizer
        self.model = AutoModelForCausalLM.from_pretrained(config.model.name)
        self._random = torch.Generator().manual_seed(config.run.seed)

    @torch.no_grad()
    def groups(self, prompts: list[Prompt], size: int, version: int) -> list[Scored]:
        """Sample with the learner's present weights, and score."""
        self.model.load_state_dict(dict(self._trainer.sampler_tensors()), strict=False)
        limit = self._config.sampling.max_new_tokens
        newest = torch.tensor([prompt.token_ids.tolist() for prompt in prompts]).repeat_interleave(size, 0)
        cache, drawn, distributions = None, [], []
        # A prompt's noise does not depend on when it is sampled, so runs of one seed differ less by luck.
        shape = (size, limit, self.model.config.vocab_size)
        noise = torch.cat([torch.empty(shape).exponential_(generator=self._random) for _ in prompts])
        for position in range(limit):
            output = self.model(newest, past_key_values=cache, logits_to_keep=1)
            cache, logps = output.past_key_values, output.logits[:, -1].log_softmax(-1)
            newest = (logps.exp() / noise[:, position]).argmax(-1, keepdim=True)
            drawn.append(newest)
            distributions.append(logps)
        rows = zip(torch.cat(drawn, 1).tolist(), torch.stack(distributions, 1), strict=True)
        completions = [self._completion(ids, logps, version) for ids, logps in rows]
        shared = {"id": "", "version": version, "group_size": size, "max_new_tokens": limit, "temperature": 1}
        return [
            self._scored(
                Group(task=Task(prompt=prompt, **shared), completions=completions[at * size :][:size])
            )
            for at, prompt in enumerate(prompts)
        ]

    def _completion(self, ids: list[int], distributions: torch.Tensor, version: int) -> Completion:
        stops = self._tokenizer.eos_token_id in ids
        length = ids.index(self._tokenizer.eos_token_id) + 1 if stops else len(ids)
        ids, distributions = ids[:length], distributions[:length]
        logps, arrays = distributions[range(length), ids], {}
        if width := self._config.algorithm.top_logprobs:
            top = distributions.topk(width)
            arrays = {TOP_IDS: top.indices.int().numpy(), TOP_LOGPS: top.values.numpy()}
        return Completion.of(ids, logps, [(version, length)], "stop" if stops else "length", True, **arrays)

    def _scored(self, group: Group) -> Scored:
        ids = [completion.token_ids.tolist() for completion in group.completions]
        texts = self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        answers = [group.task.prompt.answer] * len(ids)
        rewards = {r.label: getattr(digit_rewards, r.label)(texts, answers) for r in self._config.rewards}
        marker = self._tokenizer.convert_tokens_to_ids(self._config.algorithm.jepo.marker)
        chains = [row.index(marker) + 1 if marker in row[1:] else None for row in ids]
        return Scored(group=group, scores=Scores(rewards=rewards, chain_lengths=chains))


def _ess_scale(trainer: Trainer, batch: list[Scored]) -> float:
    """VCPO's factor on the learning rate (arXiv:2602.17616): √(ESS / completions), from sequence ratios."""
    pairs = [(s.group.task.prompt.token_ids, c) for s in batch for c in s.group.completions]
    found = trainer.score([TokenSequence(prompt, c.token_ids, c.loss_mask, 1.0) for prompt, c in pairs])
    ratios = torch.tensor(
        [now.sum() - c.sampler_logps.sum() for now, (_, c) in zip(found, pairs, strict=True)]
    )
    return float((effective_size(ratios) / len(ratios)) ** 0.5)


def train_in_one_process(settings: dict[str, Any]) -> list[dict[str, float]]:
    """Each batch is trained `max_staleness` steps after it was sampled, once the run has had that many.

    `scale_by_ess` is a setting of this study alone.
    """
    config = load_config({name: value for name, value in settings.items() if name != "scale_by_ess"})
    info = load_model_info(config.model, {})
    data, trainer = TrainingData(config, info), Trainer(config, info)
    sampler, (held_out, _) = Sampler(config, trainer, info.tokenizer), read_held_out(config, info, "test")
    steps, size = config.learner.steps or 0, config.learner.groups_per_step

    def evaluate() -> dict[str, float]:
        scores = [s.scores.rewards for s in sampler.groups(held_out, config.evaluation.group_size, 0)]
        return {
            f"eval/test/rewards/{name}/mean": fmean(chain(*(s[name] for s in scores))) for name in scores[0]
        }

    before, lines, queue = evaluate(), [], deque[Scored]()
    for version in range(steps):
        room = min(config.algorithm.max_staleness + 1, steps - version) * size - len(queue)
        if prompts := [prompt for _ in range(room) if (prompt := data.next())]:
            queue += sampler.groups(prompts, config.sampling.group_size, version)
        batch = [queue.popleft() for _ in range(size)]
        rate = config.learner.learning_rate * (
            _ess_scale(trainer, batch) if "scale_by_ess" in settings else 1
        )
        metrics = train_step(trainer.algorithm, trainer.policy, batch, version, rate).metrics
        lines.append({"step": version + 1, **trainer.algorithm.sample_metrics(batch), **metrics})
    lines[0] |= before
    lines[-1] |= evaluate()
    return lines
