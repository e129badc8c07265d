"""The world model's part of a step: judge the new episodes, add them to the buffer, and learn from it.

Only rank 0 has it. Its draws are seeded by the run's seed and the step, so a replay repeats them.
"""

import copy
import math
import time
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor

from common.config import Config
from common.config.needs import TreeSearch
from common.messages import Scored
from common.world_model import ENCODER, NETWORK
from common.world_model.encoder import Embeddings
from common.world_model.network import KNOWN_COMMANDS, Network, Shape, command_key, scale_for, stacked
from learner.algorithms.base import TrainingGroup
from learner.algorithms.turn_rewards import returns_to_go
from learner.policy.model_info import ModelInfo

from . import files
from .bins import widen_bins
from .buffer import ReplayBuffer, Sample, Trajectory
from .episodes import time_per_turn, trajectories_of
from .losses import WEIGHTS, losses, measures
from .targets import Turns, commands_of, next_observations, predict, targets

log = structlog.get_logger()

_TARGET_RATE = 0.05
"""The share of the way by which the target network follows, at each update."""
_MAX_GRAD_NORM, _WEIGHT_DECAY = 10.0, 1e-4
_MEASURED_AT_ONCE = 256
_REFITTED_TURNS = 2048
"""The turns at which the heads are fitted to wider bins."""


class Critique(NamedTuple):
    """What the language model's part of the step gets from the world model's."""

    advantages: list[list[list[float]]]
    """By group, completion and turn: the value's target less its prediction. NaN without a score."""
    warming_up: bool
    """If so, the language model stays as it is."""

    def add_advantages(self, groups: Sequence[TrainingGroup]) -> None:
        for group, advantages in zip(groups, self.advantages, strict=True):
            group.turn_advantages = advantages


class WorldModelTrainer:
    def __init__(self, config: Config, info: ModelInfo) -> None:
        self.configure(config)
        settings = self._settings
        self._encoder = files.load_encoder(settings.encoder, info.commits)
        self._encoder_digest = self._encoder.digest()
        with torch.random.fork_rng(devices=[]):  # the policy's draws must not depend on this
            torch.manual_seed(config.run.seed)
            self.network = Network(Shape(self._encoder.size, settings.width, settings.layers, settings.heads))
        if saved := files.read_saved_network(Path(config.model.name), self.network, self._encoder_digest):
            self.network.load_state_dict(saved)
            log.info("starting from the model's own world model", model=config.model.name)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self._optimizer = torch.optim.AdamW(self.network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        self.buffer = ReplayBuffer()

    def configure(self, config: Config) -> None:
        search = config.algorithm.needs.search
        assert search and search.world_model
        self._config, self._settings = config, search.world_model
        self._search: TreeSearch = search

    def step(self, batch: Sequence[Scored], version: int) -> tuple[Critique, dict[str, float]]:
        began = time.perf_counter()
        groups = [trajectories_of(scored, self._config) for scored in batch]
        new = [each for group in groups for each in group if each]
        embeddings = self._embed(new)
        encoded = time.perf_counter()

        # Before it trains on them, these turns are held out, and their predicted values know no outcome.
        self._standardise_once(new, embeddings)
        metrics, advantages = self._measure(new, embeddings)

        self.buffer.add(new, embeddings)
        self.buffer.trim(self._settings.buffer_turns)
        if self.buffer.turns:
            rng = np.random.default_rng([self._config.run.seed, version])
            self._widen_bins(new, rng)
            metrics |= self._learn(rng)

        warming_up = version < self._settings.warmup_steps
        if version == 0 and warming_up:
            log.info("the language model waits for the world model", steps=self._settings.warmup_steps)
        metrics |= time_per_turn(batch) | {
            "world_model/warming_up": float(warming_up),
            "world_model/buffer_turns": self.buffer.turns,
            "world_model/left_out_episodes": sum(map(len, groups)) - len(new),
            "perf/encoder_s": encoded - began,
            "perf/world_model_s": time.perf_counter() - encoded,
        }
        return Critique(_by_episode(advantages, batch, groups), warming_up), metrics

    def score_held_out(self, groups: Sequence[Scored]) -> dict[str, float]:
        """It changes nothing, since a replay has no evaluations."""
        episodes = [each for scored in groups for each in trajectories_of(scored, self._config) if each]
        return self._measure(episodes, self._embed(episodes))[0]

    def _embed(self, trajectories: list[Trajectory]) -> Embeddings:
        texts = (text for each in trajectories for text in each.view.texts)
        known = self.buffer.embeddings
        return ChainMap(known, dict(self._encoder.embed(text for text in texts if text not in known)))

    def _standardise_once(self, new: list[Trajectory], embeddings: Embeddings) -> None:
        """The first episodes fix how embeddings are standardised."""
        if new and not self.network.centre.any():
            for network in (self.network, self.target):
                network.standardise_for([each.view for each in new], embeddings)

    def _widen_bins(self, new: list[Trajectory], rng: np.random.Generator) -> None:
        """So that they span these episodes' rewards and returns too."""
        search, before = self._search, float(self.network.largest)
        sizes = [abs(x) for each in new for x in each.rewards + returns_to_go(each.rewards, search.discount)]
        largest = max([before, *sizes])
        if before and scale_for(largest) != scale_for(before):  # until a first reward, 0 fits any scale
            samples = self.buffer.sample(_REFITTED_TURNS, rng)
            for network in (self.network, self.target):
                widen_bins(network, largest, samples, self.buffer.embeddings, search.history)
        for network in (self.network, self.target):
            network.largest.fill_(largest)

    @torch.no_grad()
    def _measure(self, episodes: list[Trajectory], embeddings: Embeddings) -> tuple[dict[str, float], Tensor]:
        """How well these episodes are predicted, and the advantage of each of their turns."""
        samples = [(each, turn) for each in episodes for turn in range(len(each.rewards))]
        known = self.buffer.commonest_commands(KNOWN_COMMANDS)
        found: dict[str, list[float]] = defaultdict(list)
        advantages = [torch.zeros(0, dtype=torch.float64)]
        for start in range(0, len(samples), _MEASURED_AT_ONCE):
            some = samples[start : start + _MEASURED_AT_ONCE]
            predicted, wanted = self._compare(some, known, embeddings)
            advantages.append(wanted.value - self.network.mean(predicted.value))
            for name, values in measures(self.network, predicted, wanted, next_observations(some)).items():
                found[f"world_model/{name}"] += values.tolist()
        return {name: fmean(values) for name, values in found.items()}, torch.cat(advantages)

    def _compare(
        self, samples: list[Sample], known: list[str], embeddings: Embeddings
    ) -> tuple[Turns, Turns]:
        commands = commands_of(samples, known)
        predicted = predict(self.network, samples, commands, embeddings, self._search.history)
        return predicted, targets(self.target, samples, commands, embeddings, self._search)

    def _learn(self, rng: np.random.Generator) -> dict[str, float]:
        settings, buffer, network = self._settings, self.buffer, self.network
        known = buffer.commonest_commands(KNOWN_COMMANDS)
        network.commands.zero_()[: len(known)] = stacked(known, buffer.embeddings)
        network.command_keys.zero_()[: len(known)] = torch.tensor([command_key(text) for text in known])
        self._optimizer.param_groups[0]["lr"] = settings.learning_rate
        samples = buffer.sample(settings.updates_per_step * settings.batch_size, rng)
        found, skipped = defaultdict(list), 0
        for start in range(0, len(samples), settings.batch_size):
            some = samples[start : start + settings.batch_size]
            parts = losses(network, *self._compare(some, known, buffer.embeddings))
            skipped += not self._update(torch.stack([WEIGHTS[name] * x for name, x in parts.items()]).sum())
            for name, loss in parts.items():
                found[f"world_model/{name}_loss"].append(loss.item())
        if skipped:
            log.warning("world model updates skipped", count=skipped, cause="the gradient is not finite")
        return {name: fmean(each) for name, each in found.items()} | {"world_model/skipped_updates": skipped}

    def _update(self, loss: Tensor) -> bool:
        """False if it was skipped."""
        self._optimizer.zero_grad()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRAD_NORM).isfinite():
            return False
        self._optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.target.parameters()), list(self.network.parameters()), _TARGET_RATE
            )
        return True

    def models(self, *, frozen: bool = False) -> dict[str, Iterable[tuple[str, Tensor]]]:
        """For a version. The network's tensors are copies, because they are read during the next step."""
        network = [(name, tensor.clone()) for name, tensor in self.network.state_dict().items()]
        return {NETWORK: network, ENCODER: self._encoder.tensors()} if frozen else {NETWORK: network}

    def save_model(self, folder: Path) -> None:
        files.save_models(folder, self.models(frozen=True), self._encoder_digest)

    def save_state(self, folder: Path) -> None:
        parts = {"network": self.network.state_dict(), "target": self.target.state_dict()}
        parts |= {f"adam{index}": own for index, own in self._optimizer.state_dict()["state"].items()}
        files.save_state(folder, parts | {"buffer": self.buffer.to_tensors()}, self._encoder_digest)

    def load_state(self, folder: Path) -> None:
        if not (parts := files.read_state(folder, self.network, self._encoder_digest)):
            log.info("the checkpoint has no world model, so that starts untrained", checkpoint=str(folder))
            return
        self.network.load_state_dict(parts.pop("network"))
        self.target.load_state_dict(parts.pop("target"))
        self.buffer = ReplayBuffer.from_tensors(parts.pop("buffer"))
        moments = {int(name.removeprefix("adam")): own for name, own in parts.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})


def _by_episode(
    advantages: Tensor, batch: Sequence[Scored], groups: list[list[Trajectory | None]]
) -> list[list[list[float]]]:
    values = iter(advantages.tolist())
    return [
        [
            list(islice(values, len(each.rewards))) if each else [math.nan] * len(completion.segments)
            for each, completion in zip(group, scored.group.completions, strict=True)
        ]
        for group, scored in zip(groups, batch, strict=True)
    ]
