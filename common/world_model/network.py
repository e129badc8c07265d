"""The world model's network, after UniZero (arXiv:2406.10667): a causal transformer over an episode's turns.

    token     goal        action 0     latent 1    action 1    ...
    predicts  state 0     transition   state 1     transition

The goal is the prompt with the first observation, and a latent stands for a later observation. A *state* is a
value, a policy, and which commands are admissible. A *transition* is the next latent, a reward, and the end.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from .encoder import Embeddings
from .view import View, Window

BINS = 21
KNOWN_COMMANDS = 512
_GOAL, _ACTION, _OBSERVATION = slice(0, 2), 2, 3
"""Rows of `Network.centre`. The goal has one for the prompt and one for the first observation."""


class Shape(NamedTuple):
    embedding: int
    width: int
    layers: int
    heads: int


class State(NamedTuple):
    """Each has the shape [batch, ...]. The last two give logits through `command_logits`."""

    value: Tensor
    """Logits over the bins."""
    policy: Tensor
    admissible: Tensor


class Transition(NamedTuple):
    latent: Tensor
    reward: Tensor
    """Logits over the bins."""
    end: Tensor
    """The logit that the episode ends, other than at the turn limit."""


def command_logits(query: Tensor, commands: Tensor) -> Tensor:
    """[..., width + 1] with action tokens [commands, width] gives [..., commands]. The last is a bias."""
    return query[..., :-1] @ commands.T / math.sqrt(commands.shape[-1]) + query[..., -1:]


def command_key(text: str) -> int:
    """Never 0, which marks an unused row."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 1 or 1


def scale_for(largest: float) -> float:
    """A power of two, so that it seldom changes."""
    return 2.0 ** math.ceil(math.log2(largest)) if largest else 1.0


def stacked(texts: Sequence[str], embeddings: Embeddings) -> Tensor:
    return torch.from_numpy(np.array([embeddings[text] for text in texts]))


class Network(nn.Module):
    shape: Tensor
    centre: Tensor
    """The mean embedding of each kind of text. Those of one kind, such as a game's goals, are much alike."""
    spread: Tensor
    largest: Tensor
    """The largest size of a reward or a return so far."""
    commands: Tensor
    """Embeddings of the replay buffer's commonest commands, which a search may imagine to become valid."""
    command_keys: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size, width = shape.embedding, shape.width
        self.goal = nn.Linear(2 * size, width)
        self.action, self.observation = nn.Linear(size, width), nn.Linear(size, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, shape.heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(shape.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.next_latent = nn.Linear(width, width)
        self.value, self.reward, self.end = _head(width, BINS), _head(width, BINS), _head(width, 1)
        self.policy, self.admissible = _head(width, width + 1), _head(width, width + 1)
        nn.init.constant_(self.admissible.bias[-1:], -2.0)  # most commands are not
        self.register_buffer("shape", torch.tensor(shape))
        self.register_buffer("centre", torch.zeros(4, size))
        self.register_buffer("spread", torch.ones(1))
        self.register_buffer("largest", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("commands", torch.zeros(KNOWN_COMMANDS, size))
        self.register_buffer("command_keys", torch.zeros(KNOWN_COMMANDS, dtype=torch.int64))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """From a `state_dict`, which it copies."""
        network = cls(Shape(*tensors["shape"].tolist()))
        network.load_state_dict(tensors)
        return network

    def standardise_for(self, views: Sequence[View], embeddings: Embeddings) -> None:
        """Set `centre` and `spread` from the texts of these episodes."""
        kinds = (
            {view.prompt for view in views},
            {view.observations[0] for view in views},
            {text for view in views for text in view.commands},
            {text for view in views for text in view.observations[1:]},
        )
        vectors = [stacked(sorted(texts), embeddings) for texts in kinds]
        self.centre.copy_(torch.stack([each.mean(0) for each in vectors]))
        self.spread.fill_(float(torch.cat(vectors).var(0).mean().sqrt()) or 1.0)

    def action_tokens(self, embeddings: Tensor) -> Tensor:
        return _normalised(self.action(self._standardised(embeddings, _ACTION)))

    def latents(self, embeddings: Tensor) -> Tensor:
        return _normalised(self.observation(self._standardised(embeddings, _OBSERVATION)))

    def tokens(self, windows: Sequence[Window], embeddings: Embeddings) -> Tensor:
        """[windows, tokens, width], padded at the end. A window of n texts has n − 1 tokens."""
        length = max(len(window.texts) for window in windows)
        padded = [text for texts, _ in windows for text in texts + texts[:1] * (length - len(texts))]
        inputs = stacked(padded, embeddings).view(len(windows), length, -1)
        tokens = inputs.new_empty(len(windows), length - 1, self.goal.out_features)
        tokens[:, 0] = _normalised(self.goal(self._standardised(inputs[:, :2], _GOAL).flatten(1)))
        tokens[:, 1::2] = self.action_tokens(inputs[:, 2::2])
        tokens[:, 2::2] = self.latents(inputs[:, 3::2])
        return tokens

    def forward(self, tokens: Tensor, first_turns: Sequence[int]) -> Tensor:
        """The hidden states. A position counts from the episode's start, so it tells the turns left."""
        _, length, width = tokens.shape
        positions = 2 * torch.tensor(first_turns)[:, None] + torch.arange(length)
        positions[:, 0] = 0
        # Each dtype is named: while an engine loads a model, torch's default is that model's in all threads.
        angles = positions[..., None] * torch.logspace(0, -3, width // 2, dtype=tokens.dtype)
        # What an action is worth depends on the goal. Attention alone is slow to learn such a product.
        goal, later = tokens[:, :1], tokens[:, 1:]
        hidden = torch.cat([goal, later * (1 + goal)], 1) + torch.cat([angles.sin(), angles.cos()], -1)
        mask = nn.Transformer.generate_square_subsequent_mask(length, dtype=tokens.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return torch.as_tensor(self.norm(hidden))

    def state(self, hidden: Tensor) -> State:
        return State(self.value(hidden), self.policy(hidden), self.admissible(hidden))

    def transition(self, hidden: Tensor) -> Transition:
        latent = _normalised(self.next_latent(hidden))
        return Transition(latent, self.reward(hidden), self.end(hidden)[..., 0])

    @property
    def scale(self) -> float:
        """The bins lie evenly from −scale to scale."""
        return scale_for(float(self.largest))

    @property
    def bins(self) -> Tensor:
        """As shares of `scale`."""
        return torch.linspace(-1, 1, BINS, dtype=torch.float64)

    def mean(self, logits: Tensor) -> Tensor:
        """The value or reward that these logits over the bins stand for, in float64."""
        return logits.double().softmax(-1) @ self.bins * self.scale

    def two_hot(self, values: Tensor) -> Tensor:
        """Each value as shares of the two nearest bins, whose mean it is."""
        distances = ((values / self.scale).clamp(-1, 1)[..., None] - self.bins).abs()
        return (1 - distances * (BINS // 2)).clamp(min=0).float()

    def _standardised(self, embeddings: Tensor, kind: int | slice) -> Tensor:
        return (embeddings - self.centre[kind]) / self.spread


def _normalised(vectors: Tensor) -> Tensor:
    return layer_norm(vectors, vectors.shape[-1:])


def _head(inputs: int, outputs: int) -> nn.Linear:
    """It starts at 0, so that a search in an untrained model follows the prior, and not random values."""
    head = nn.Linear(inputs, outputs)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head
