"""A run of the curriculum's study: in one process, until the held-out reward reaches a goal.

The data, the curriculum, the ledger and the training step are the learner's own. Sampling and scoring are
those of `one_process.py`, and the few lines that stand for the dispatcher and the receiver are here.
"""

from itertools import islice
from pathlib import Path

from common.messages import Group, Scored
from learner.curriculum.chooser import Chooser
from learner.curriculum.review import review
from learner.data.training import TrainingData
from learner.flow.ledger import Arrived, Filtered, Issued, Ledger, Stepped
from learner.policy.model_info import load_model_info
from learner.trainer import Trainer
from rollstream import load_config

from .codes import Name, expected_rewards, held_out_rows, solutions
from .harness import Run, Settings
from .one_process import Sampler

_EVALUATE_EVERY, _MOST_GROUPS = 40, 3000
"""In sampled groups."""


class _OneProcess:
    def __init__(self, settings: Settings) -> None:
        self.config = config = load_config(settings)
        info = load_model_info(config.model, {})
        self.data, self.trainer = TrainingData(config, info, lambda _: None), Trainer(config, info)
        self.sampler = Sampler(config, self.trainer, info.tokenizer)
        self.ledger, self.chooser = Ledger(config=config), Chooser(config, self.data)
        self.tokens = self.with_signal = 0

    def sample(self) -> None:
        """Until the ledger has no more room, so that every group is trained `max_staleness` steps late."""
        ledger, config, settings = self.ledger, self.config, self.config.algorithm
        patience = settings.dynamic_sampling_batches * config.learner.groups_per_step
        while prompts := list(islice(self.chooser.prompts(ledger.pools, ledger.version), ledger.room())):
            for each in self.sampler.groups(prompts, config.sampling.group_size, ledger.version):
                task = each.group.task.model_copy(update={"id": str(ledger.issued + 1)})
                group = Group(task=task, completions=each.group.completions)
                scored = Scored(group=group, scores=each.scores, scoring=config.scoring)
                has_signal = self.trainer.algorithm.has_signal(scored)
                drops = settings.dynamic_sampling and not has_signal and len(ledger.filtered) < patience
                ledger.apply(Issued(tasks=[task], data_position=self.data.position))
                ledger.apply(Filtered(scored=scored) if drops else Arrived(scored=scored))
                self.tokens += sum(completion.length for completion in group.completions)
                self.with_signal += has_signal

    def step(self) -> dict[str, float]:
        ledger, algorithm = self.ledger, self.trainer.algorithm
        groups = ledger.next_batch(more_prompts=True) or []
        batch = [g for g in groups if not self.config.algorithm.dynamic_sampling or algorithm.has_signal(g)]
        self.trainer.train(batch, ledger.version)
        pools, metrics = review(groups, ledger, algorithm, self.data)
        trained = [scored.group.task.id for scored in batch]
        others = [scored.group.task.id for scored in groups if scored.group.task.id not in trained]
        ledger.apply(Stepped(trained=trained, without_signal=others, pools=pools))
        return metrics


def train_to_goal(name: Name, settings: Settings, goal: float) -> Run:
    """A line for each evaluation. It counts all sampled tokens, whether trained, dropped or waiting."""
    run, lines, metrics = _OneProcess(settings), [], dict[str, float]()
    held_out = solutions(Path(run.config.model.name), held_out_rows(name))
    while True:
        counts = {"step": run.ledger.version, "groups": run.ledger.issued, "tokens": run.tokens}
        counts["with_signal"] = run.with_signal
        run.sample()  # which gives the sampler's model the learner's weights
        if not lines or counts["groups"] >= lines[-1]["groups"] + _EVALUATE_EVERY:
            score = float(expected_rewards(name, run.sampler.model, held_out).mean())
            lines.append({**counts, "score": score, **metrics})
            if score >= goal or counts["groups"] >= _MOST_GROUPS:
                return lines
        metrics = run.step()
