"""Everything that roles say to each other: versioned msgpack, validated on arrival."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Literal, Self, TypeVar

import msgpack
import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from .config import Config
from .config.priorzero import Player
from .gpus import GpuSplit

FORMAT = 1
MAX_MESSAGE_BYTES = 256 * 2**20

_BIG_INTEGER = 1  # a msgpack extension type: answers in maths data outgrow 64 bits


class BadMessage(ValueError):
    """Bytes that are not a message of the expected kind, or a message too large to send."""


def _array_of(dtype: str) -> Callable[[Any], NDArray[Any]]:
    def validate(value: Any) -> NDArray[Any]:
        if isinstance(value, bytes):
            return np.frombuffer(value, dtype).copy()  # a copy is writable, as torch wants
        try:
            return np.ascontiguousarray(value, dtype).reshape(-1)
        except (TypeError, OverflowError) as error:
            raise ValueError(str(error)) from None

    return validate


_AS_BYTES = PlainSerializer(lambda array: array.tobytes())
TokenIds = Annotated[NDArray[np.int32], PlainValidator(_array_of("<i4")), _AS_BYTES]
LogProbs = Annotated[NDArray[np.float32], PlainValidator(_array_of("<f4")), _AS_BYTES]
Mask = Annotated[NDArray[np.bool_], PlainValidator(_array_of("?")), _AS_BYTES]


class Message(BaseModel):
    """Unknown fields are ignored, so a field with a default can be added within one format."""

    model_config = ConfigDict(frozen=True)


class Prompt(Message):
    """One row of data, tokenised."""

    token_ids: TokenIds
    content: str | list[dict[str, Any]]
    """The text or chat messages that reward functions get as the prompt."""
    answer: Any = None
    reference: str | None = None
    """What JEPO trains on."""
    columns: dict[str, Any] = Field(default_factory=dict)
    """The row's other columns, under their own names."""
    origin: str = ""
    """Where the row came from, such as `train.jsonl:12`."""
    source: str = ""
    """The `path` or `reasoning_gym` of its source, for rewards that are for some sources alone."""

    def identity(self, *, of_episode: bool) -> bytes:
        """Equal for rows that pose the same problem. An environment reads the other columns too."""
        hidden = repr((self.answer, sorted(self.columns.items()))) if of_episode else ""
        return self.token_ids.tobytes() + hidden.encode()


class Task(Message):
    id: str
    prompt: Prompt
    version: int = Field(ge=0)
    """The learner's version at issue. No older weights may sample this task."""
    group_size: int = Field(ge=1)
    max_new_tokens: int = Field(ge=1)
    temperature: float = Field(ge=0)
    held_out: str | None = None
    """The held-out set, for an evaluation task."""
    attempt: int = 0
    player: Player = "search"
    """Read only under PriorZero."""


class Decision(Message):
    """What PriorZero's search was given at one turn, and what it found. The lists go by action."""

    prompt: TokenIds
    actions: list[TokenIds]
    prior: list[FiniteFloat]
    visits: list[Annotated[int, Field(ge=0)]]
    chosen: int

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 <= self.chosen < len(self.actions) == len(self.prior) == len(self.visits):
            raise ValueError("actions, prior and visits differ in length, or the choice is not among them")
        if not (self.visits[self.chosen] and all(map(len, [self.prompt, *self.actions]))):
            raise ValueError("the choice was never visited, or the prompt or an action is empty")
        return self


class Turn(Message):
    """A reply of the model, and the answer to it. The texts are for rewards and people."""

    reply: str
    observation: str = ""
    reward: FiniteFloat = 0.0
    parts: dict[str, FiniteFloat] = Field(default_factory=dict)
    """If the environment gave the reward by name: the values that it is the sum of."""
    tool_calls: int = 0
    tool_failures: int = 0
    decision: Decision | None = None


Ending = Literal["done", "turn_limit", "token_limit", "time_limit", "failed"]


class Episode(Message):
    prompt: TokenIds
    """In place of the task's: with the tools and the first observation, which only a generator knows."""
    observation: str
    """The first."""
    turns: list[Turn]
    ending: Ending
    error: str = ""
    """Why it failed. Its completion then has no tokens, and no reward scores it."""
    messages: list[dict[str, Any]] = Field(default_factory=list)
    """With tools: the parsed replies and the answers that the model read, for TRL's reward functions."""


FinishReason = Literal["stop", "length", "abort"]


class Completion(Message):
    token_ids: TokenIds
    log_probs: LogProbs
    """Of each token, under the distribution that the sampler drew it from."""
    loss_mask: Mask
    spans: list[tuple[int, int]]
    """(version, number of tokens), in order."""
    finish_reason: FinishReason
    """`abort` marks an unfinished completion, which another generator may continue."""
    episode: Episode | None = None
    """With an environment or tools. The tokens are then those of all turns, with the observations masked.

    Under PriorZero they are those of the actions taken, each of which had a prompt of its own.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        length = len(self.token_ids)
        if not length == len(self.log_probs) == len(self.loss_mask) == sum(n for _, n in self.spans):
            raise ValueError("token ids, log-probs, loss mask and spans differ in length")
        if any(version < 0 or n < 1 for version, n in self.spans) or self.token_ids.min(initial=0) < 0:
            raise ValueError("a span is empty, or a version or token id is negative")
        if not -np.inf < self.log_probs.min(initial=0) <= self.log_probs.max(initial=0) <= 1e-3:
            raise ValueError("a sampler log-prob is missing, not finite or above 0")
        return self

    @classmethod
    def unbegun(cls) -> Self:
        return cls.model_validate(
            {"token_ids": [], "log_probs": [], "loss_mask": [], "spans": [], "finish_reason": "abort"}
        )

    def prompt_ids(self, task: Task) -> TokenIds:
        """The tokens that these follow."""
        return self.episode.prompt if self.episode else task.prompt.token_ids

    def followed_by(self, ending: "Completion") -> "Completion":
        spans = [*self.spans, *ending.spans]
        return Completion(
            token_ids=np.concatenate([self.token_ids, ending.token_ids]),
            log_probs=np.concatenate([self.log_probs, ending.log_probs]),
            loss_mask=np.concatenate([self.loss_mask, ending.loss_mask]),
            spans=[(version, sum(n for _, n in run)) for version, run in groupby(spans, itemgetter(0))],
            finish_reason=ending.finish_reason,
        )


class Group(Message):
    """A task and its completions. On a task stream it has none yet, or unfinished ones."""

    task: Task
    completions: list[Completion] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.completions) not in (0, self.task.group_size):
            raise ValueError(f"{len(self.completions)} completions in a group of {self.task.group_size}")
        return self

    @property
    def finished(self) -> bool:
        return bool(self.completions) and all(c.finish_reason != "abort" for c in self.completions)

    @property
    def oldest_version(self) -> int:
        versions = (version for completion in self.completions for version, _ in completion.spans)
        return min(versions, default=self.task.version)


class RewardError(Message):
    """A reward function raised, hung or crashed. These completions count as wholly unscored."""

    reward: str
    completions: list[int]
    traceback: str


class Scores(Message):
    rewards: dict[str, list[FiniteFloat | None]] = Field(default_factory=dict)
    """One value per completion, by the reward's name; a part is called `<reward>/<part>`."""
    errors: list[RewardError] = Field(default_factory=list)
    metrics: dict[str, list[FiniteFloat]] = Field(default_factory=dict)
    """What reward functions gave to `log_metric`."""
    extras: dict[str, list[Any]] = Field(default_factory=dict)
    """What reward functions gave to `log_extra`."""
    chain_lengths: list[int | None] | None = None
    """For JEPO: the tokens of each chain, marker included, or None where it is malformed."""


class Scored(Message):
    group: Group
    scores: Scores
    scoring: str = ""
    """`Config.scoring` of the worker that scored it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        size = self.group.task.group_size
        if not self.group.finished:
            raise ValueError("the group has unfinished completions")
        if any(len(values) != size for values in self.scores.rewards.values()):
            raise ValueError("a reward does not have one value per completion")
        if self.scores.chain_lengths is not None and len(self.scores.chain_lengths) != size:
            raise ValueError("there is not one chain length per completion")
        if any(not 0 <= index < size for error in self.scores.errors for index in error.completions):
            raise ValueError("a reward error names a completion that the group does not have")
        return self


class Failure(Message):
    """Takes the place of a group that a worker had to set aside."""

    task_id: str
    role: str
    reason: str
    error: str


class Settings(Message):
    """All that a worker needs to join a run, but the weights."""

    config: Config
    dtype: Literal["bfloat16", "float32"]
    context_length: int
    stop_ids: list[int]
    files: dict[str, bytes]
    """The model's config and tokenizer, by file name. Never code."""
    training_rows: int = 0
    adapter_config: bytes = b""
    """With LoRA, peft's `adapter_config.json`."""
    gpu_split: GpuSplit | None = None
    """From the memory plan, for generators that share a GPU with the learner."""


Role = Literal["generator", "reward"]
ROLE_NAMES = {"generator": "generator", "reward": "reward worker"}


class WorkerStatus(Message):
    role: Role
    host: str
    pid: int
    beat: int = 0
    """Counts up while the worker lives, so that nobody compares clocks across machines."""
    ready: bool = False
    version: int | None = None
    digest: str = ""
    """Of a generator's weights, or of a reward worker's code."""
    engine: str = ""
    wants_probe: bool = False
    """Whether this generator has yet to compare its log-probs with the learner's."""
    busy: int = 0
    """Groups in hand."""
    trouble: str = ""
    """Why it hands its tasks back, while it does."""
    totals: dict[str, float] = Field(default_factory=dict)
    """Counts and seconds since it joined."""


class Departure(Message):
    """Why a worker has ended with an error."""

    role: Role
    worker: str
    host: str
    error: str
    wrong_input: bool
    """Whether it was an `InputError`, which no restart mends."""
    was_ready: bool


class Submission(Message):
    id: str
    rows: list[tuple[str, dict[str, Any]]]
    """Each row after its origin."""


class Receipt(Message):
    """The learner's answer to a submission, which it takes whole or not at all."""

    refusal: str | None = None
    full: bool = False


M = TypeVar("M", bound=Message)


def _pack_other(value: object) -> object:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, hex(value).encode())
    raise TypeError(f"a {type(value).__name__} cannot travel in a message")


def _unpack_other(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int(data, 16)


def encode(message: Message, limit: int | None = MAX_MESSAGE_BYTES) -> bytes:
    kind = type(message).__name__
    data: bytes = msgpack.packb(
        [FORMAT, kind, message.model_dump()], default=_pack_other, unicode_errors="surrogatepass"
    )
    if limit and len(data) > limit:
        raise BadMessage(f"a {kind} of {len(data):,} bytes is over the limit of {limit:,}")
    return data


def decode(data: bytes, *kinds: type[M], limit: int | None = MAX_MESSAGE_BYTES) -> M:
    """Read a message of one of these kinds, or raise `BadMessage`."""
    if limit and len(data) > limit:
        raise BadMessage(f"a message of {len(data):,} bytes is over the limit of {limit:,}")
    try:
        version, name, fields = msgpack.unpackb(
            data, ext_hook=_unpack_other, strict_map_key=False, unicode_errors="surrogatepass"
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise BadMessage(f"not a Rollstream message: {error}") from None
    if version != FORMAT:
        raise BadMessage(f"message format {version!r:.20}, where this Rollstream reads format {FORMAT}")
    for kind in kinds:
        if kind.__name__ == name:
            try:
                return kind.model_validate(fields)
            except ValidationError as error:
                first = error.errors()[0]
                raise BadMessage(f"{'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}") from None
    raise BadMessage(f"a {name!r:.40} where a {' or '.join(kind.__name__ for kind in kinds)} was expected")
