"""The learner's own data, curriculum and ledger, with scripted rewards in place of a model."""

import random
from itertools import islice

from common.messages import Group, Scored, Scores, Task, decode, encode
from learner.algorithms import make_algorithm
from learner.curriculum.chooser import Chooser
from learner.curriculum.review import review
from learner.data.training import TrainingData
from learner.flow.ledger import Arrived, Configured, Issued, Ledger, Stepped
from tests.support.data_files import model_info
from tests.support.groups import completion

INFO = model_info(chat=False)


def rows_with(chances, first=0):
    """Each row's answer is its chance of being solved."""
    return [{"prompt": f"{number}=", "answer": str(chance)} for number, chance in enumerate(chances, first)]


def scored_with(config, task, errors=(), **rewards):
    group = Group(task=task, completions=[completion(task.version)] * task.group_size)
    return Scored(group=group, scores=Scores(rewards=rewards, errors=errors), scoring=config.scoring)


class ScriptedRun:
    def __init__(self, config, ledger=None):
        self.config, self.ledger = config, ledger or Ledger(config=config)
        self.data, self.algorithm = TrainingData(config, INFO, lambda _: None), make_algorithm(config, INFO)
        if self.ledger.data_position:
            self.data.seek(self.ledger.data_position)
        self.chooser = Chooser(config, self.data)
        self.chance = lambda prompt: float(prompt.answer)
        self.prompts, self.metrics = [], []

    def resumed(self, config=None):
        ledger = decode(encode(self.ledger), Ledger)
        if config:
            ledger.apply(Configured(config=config))
        return ScriptedRun(config or self.config, ledger)

    def issue(self):
        ledger, size = self.ledger, self.config.sampling.group_size
        shared = {"version": ledger.version, "group_size": size, "max_new_tokens": 8, "temperature": 1}
        prompts = list(islice(self.chooser.prompts(ledger.pools, ledger.version), ledger.room()))
        tasks = [Task(id=str(n), prompt=p, **shared) for n, p in enumerate(prompts, ledger.issued + 1)]
        ledger.apply(Issued(tasks=tasks, data_position=self.data.position))
        self.prompts += prompts
        return tasks

    def score(self, task):
        dice, chance = random.Random(task.id), self.chance(task.prompt)
        values = [float(dice.random() < chance) for _ in range(task.group_size)]
        return scored_with(self.config, task, **{self.config.rewards[0].label: values})

    def step(self, batch):
        change, metrics = review(batch, self.ledger, self.algorithm, self.data)
        self.metrics.append(metrics | self.algorithm.sample_metrics(batch))
        event = Stepped(trained=[each.group.task.id for each in batch], without_signal=[], pools=change)
        self.ledger.apply(decode(encode(event), Stepped))

    def run(self, steps=10**9):
        """Until the data ends, or for this many steps."""
        for _ in range(steps):
            for task in self.issue():
                self.ledger.apply(Arrived(scored=self.score(task)))
            if not (batch := self.ledger.next_batch(more_prompts=False)):
                break
            self.step(batch)
        return self
