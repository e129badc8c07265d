"""Settings of the update rule."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, cast

from pydantic import Field, ValidationInfo, model_validator

from .fields import Location, Options, OwnFunction, Section
from .jepo import JepoConfig
from .needs import Needs
from .priorzero import PriorZeroConfig

Aggregation = Literal["token_mean", "seq_mean_token_mean", "constant"]
Estimator = Literal["grpo", "dr_grpo", "rloo", "reinforce", "batch_scaled", "reward_to_go"]
CostlyInput = Literal["reference_logps", "top_logps"]

WEIGHT_BOUNDS = {
    "token_truncate": (0.0, 2.0),
    "token_mask": (0.5, 5.0),
    "sequence_truncate": (0.0, 2.0),
    "sequence_mask": (0.5, 2.0),
}


class LossTraits(NamedTuple):
    settings: tuple[str, ...] = ()
    """The settings that only this loss reads."""
    direct: bool = False
    """Whether its ratio is always against the sampler, so that it takes no importance weight."""
    aggregation: Aggregation = "token_mean"
    clip: tuple[float, float] = (0.2, 0.28)
    corrects_chains: bool = False
    """Whether JEPO's chains take it too. Under the other losses, JEPO weighs a stale chain as a whole."""


# Each is a file of that name in learner/algorithms/losses/.
LOSSES = {
    "complement": LossTraits(("complement_cap",), direct=True, corrects_chains=True),
    "ppo": LossTraits(("clip_low", "clip_high", "dual_clip")),
    "cispo": LossTraits(("cispo_cap",), direct=True),
    "gspo": LossTraits(("clip_low", "clip_high"), aggregation="seq_mean_token_mean", clip=(3e-4, 4e-4)),
    "drpo": LossTraits(("drpo_delta",), direct=True, aggregation="constant"),
    "dppo": LossTraits(("dppo_low", "dppo_high"), direct=True, corrects_chains=True),
    "ipo": LossTraits(("ipo_delta",), direct=True, corrects_chains=True),
    "score_centering": LossTraits(("centering_top_k", "centering_range"), direct=True),
}
OWN_LOSS = LossTraits(direct=True, corrects_chains=True)
"""The user's is treated as the default one is, but that it may also take an importance weight."""
_NEEDS = {
    "sft": Needs(rewards=False, differing_rewards=False, examples=True),
    "distill": Needs(rewards=False, differing_rewards=False, teacher=True),
}
"""Of the algorithms that have no section of their own, and do not train on rewards."""
if TYPE_CHECKING:
    LossName = str
else:
    LossName = Literal[("auto", *LOSSES)]


class CorrectionConfig(Section):
    mode: Literal[
        "auto", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "direct", "none"
    ] = "auto"
    """How stale tokens are weighted. `auto`: `token_truncate` for PPO and GSPO, else `direct`."""
    low: float | None = Field(None, ge=0, le=1)
    """In the `_mask` modes, a weight below this becomes 0. Default: 0.5."""
    high: float | None = Field(None, ge=1)
    """A weight above this is truncated or becomes 0. Default: 2, or 5 for `token_mask`."""
    geometric: tuple[float, float] | None = None
    """Reject a completion whose geometric mean ratio of learner to sampler is outside `[low, high]`."""
    negative_drift: float | None = Field(None, ge=0)
    """Reject a completion with a negative advantage whose mean log-prob has fallen by more than this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.geometric and not 0 <= self.geometric[0] < 1 < self.geometric[1]:
            raise ValueError("geometric must be [low, high] with 0 ≤ low < 1 < high, such as [0.99, 1.01]")
        return self

    @property
    def implied(self) -> dict[str, float]:
        """What the bounds are when they are left unset."""
        low, high = WEIGHT_BOUNDS.get(self.mode, WEIGHT_BOUNDS["token_truncate"])
        return {"low": low, "high": high}


class AlgorithmConfig(Section):
    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ("gamma", "lam", "critic"), "there is no critic, and rewards are not discounted"
    )

    name: Literal["grpo", "gdpo", "jepo", "priorzero", "sft", "distill"] = "grpo"
    """The update rule."""
    max_staleness: int = Field(4, ge=0)
    """The most versions by which a trained group may lag. 0 is synchronous, on-policy training."""
    adaptive_staleness: bool = True
    """Sample only as far ahead as keeps the learner busy. With `false`, always `max_staleness` steps."""
    max_mismatch_kl: float = Field(0.05, gt=0)
    """Adaptive staleness backs off, down to one step, while `correction/mismatch_kl` is above this."""
    advantage: Estimator | OwnFunction = "grpo"
    """How the sum of the rewards becomes an advantage, or your own `file.py:function`. Not under GDPO."""
    advantage_args: Options = Field(default_factory=dict)
    """Further keyword arguments of your own advantage."""
    redistribution: Literal["none", "explicit", "implicit"] = "none"
    """Favour early tokens, by spreading the reward over the tokens or by fading the advantage."""
    loss: LossName | OwnFunction = "auto"
    """The loss of one token, or your own `file.py:function`. `auto` is `complement`, or `ppo` if a setting
    of PPO or of its correction is given."""
    loss_args: Options = Field(default_factory=dict)
    """Further keyword arguments of your own loss."""
    loss_inputs: list[CostlyInput] = Field(default_factory=list)
    """Inputs of your own loss that cost time or memory, and so are made only if they are listed here."""
    folder: Location | None = None
    """The folder for the imports of your own loss and advantage. Default: the config's folder."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """The ratio is clipped at 1 minus this. Default: 0.2, or 0.0003 for GSPO."""
    clip_high: float | None = Field(None, gt=0)
    """The ratio is clipped at 1 plus this. Default: 0.28, or 0.0004 for GSPO."""
    dual_clip: float | None = Field(3.0, gt=1)
    """PPO's cap on the ratio where the advantage is negative. `null` turns it off."""
    cispo_cap: float = Field(5.0, ge=1)
    """CISPO's cap on the ratio."""
    drpo_delta: float = Field(12.5, gt=0)
    """The move in a token's probability at which DRPO's gradient has faded to 0."""
    complement_cap: float = Field(1.5, gt=1)
    """The default loss stops pushing a token down once all others have become this many times as likely."""
    dppo_low: float = Field(0.2, gt=0, le=1)
    """DPPO stops pushing a token down once its probability is this far below the sampler's."""
    dppo_high: float = Field(0.2, gt=0, le=1)
    """DPPO stops pushing a token up once its probability is this far above the sampler's."""
    ipo_delta: float = Field(0.3, gt=0, le=1)
    """IPO leaves a token out once its probability has moved this far, either way."""
    centering_top_k: int = Field(8, ge=1, le=128)
    """Score centering uses this many of the sampler's likeliest tokens at each position."""
    centering_range: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(gt=1)]] = (0.5, 5.0)
    """Score centering gives weight 0 to a token whose ratio is outside `[low, high]`."""
    aggregation: Literal["auto"] | Aggregation = "auto"
    """`auto`: `seq_mean_token_mean` for GSPO, `constant` for Dr. GRPO and DRPO, else `token_mean`."""
    updates_per_step: int = Field(1, ge=1)
    """Optimiser updates in a step, each on its own share of the groups."""
    correction: CorrectionConfig = CorrectionConfig()
    """The correction for completions that older weights sampled."""
    kl_weight: float | None = Field(None, ge=0)
    """Weight of the KL penalty to the starting model. Default: 0, or 0.001 for JEPO, or 0.01 for PriorZero
    with a world model."""
    kl_estimator: Literal["weighted_k3", "k3", "k2"] = "weighted_k3"
    """How the KL penalty is estimated from the sampled tokens."""
    entropy_weight: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    truncated_reward: Literal["zero", "keep", "soft"] = "keep"
    """For a completion that hit the length limit: `keep` its reward, `zero` it, or take a `soft` penalty."""
    soft_buffer: int | None = Field(None, ge=1)
    """The `soft` penalty grows over this many last tokens before the limit. Default: a fifth of the limit."""
    soft_penalty: float = Field(1.0, gt=0)
    """The `soft` penalty at the limit."""
    soft_reward: str | None = None
    """Under GDPO with several rewards, the one that takes the `soft` penalty."""
    mask_truncated: bool = False
    """Leave truncated completions out of the loss. Their rewards still count in the group's statistics."""
    dynamic_sampling: bool = False
    """Drop groups whose rewards are all equal, and sample others in their place."""
    dynamic_sampling_batches: int = Field(10, ge=1)
    """After dropping this many batches' worth in one step, train on what there is."""
    supervised_weight: float = Field(1.0, gt=0)
    """A factor on the loss of the sources that are `supervised`, beyond their share of the rows."""
    jepo: JepoConfig = JepoConfig()
    """Settings of `name: jepo`."""
    priorzero: PriorZeroConfig = PriorZeroConfig()
    """Settings of `name: priorzero`."""

    @model_validator(mode="before")
    @classmethod
    def _settings_of_ppo_ask_for_it(cls, values: Any) -> Any:
        """`loss_name` cannot tell these two from their defaults when they are given with the same value."""
        if not isinstance(values, dict) or "loss" in values:
            return values
        jepo = values.get("jepo")
        given = "dual_clip" in values or (isinstance(jepo, dict) and "max_chain_weight" in jepo)
        return values | {"loss": "ppo"} if given else values

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, values: Any, info: ValidationInfo) -> Any:
        base = (info.context or {}).get("base")
        if not (base and isinstance(values, dict) and values.get("folder") is None):
            return values
        has_own = any(":" in str(values.get(name)) for name in ("loss", "advantage"))
        return values | {"folder": str(base)} if has_own else values

    @property
    def has_own_loss(self) -> bool:
        return ":" in self.loss

    @property
    def has_own_advantage(self) -> bool:
        return ":" in self.advantage

    @property
    def needs(self) -> Needs:
        """An algorithm with a section of its own says there what it needs."""
        if hasattr(self, self.name):
            return cast(Needs, getattr(self, self.name).needs)
        return _NEEDS.get(self.name) or Needs(differing_rewards=not self.has_own_loss)

    @property
    def takes_turns(self) -> bool:
        """Whether the learner and the workers never compute at once, so that each can have every core."""
        return self.max_staleness == 0 or self.needs.examples

    @property
    def evaluation_settings(self) -> tuple[object, ...]:
        """Those that change what an evaluation measures. Stored runs have a hash of exactly this tuple."""
        jepo = self.jepo
        return jepo.marker, Path(jepo.split or "").name, jepo.around_reference, jepo.missing_marker

    @property
    def loss_name(self) -> str:
        """What `auto` stands for. Settings that only PPO reads keep the meaning that they have under PPO."""
        if self.loss != "auto":
            return self.loss
        correction = self.correction
        given = (self.clip_low, self.clip_high, correction.low, correction.high) != (None,) * 4
        changed = (correction.mode, self.dual_clip, self.jepo.max_chain_weight) != ("auto", 3, 2)
        return "ppo" if given or changed else "complement"

    @property
    def loss_traits(self) -> LossTraits:
        return OWN_LOSS if self.has_own_loss else LOSSES[self.loss_name]

    @property
    def loss_settings(self) -> dict[str, Any]:
        """Those that a built-in loss may name."""
        return {name: getattr(self, name) for name in (*self.loss_traits.settings, "clip_range")}

    @property
    def top_logprobs(self) -> int:
        """How many of the sampler's likeliest tokens the loss needs at each position."""
        return (
            self.centering_top_k if self.loss == "score_centering" or "top_logps" in self.loss_inputs else 0
        )

    @property
    def implied(self) -> dict[str, Any]:
        """What the settings whose default depends on others are when they are left unset."""
        low, high = self.loss_traits.clip
        return {
            "clip_low": low,
            "clip_high": high,
            "kl_weight": 1e-3 if self.name == "jepo" else 0.01 if self.needs.world_model else 0.0,
            "aggregation": self.model_copy(update={"aggregation": "auto"}).aggregation_mode,
        }

    @property
    def kl_coefficient(self) -> float:
        return float(self.implied["kl_weight"]) if self.kl_weight is None else self.kl_weight

    @property
    def needs_reference_model(self) -> bool:
        """Whether a frozen model must be loaded for the KL penalty or the user's loss."""
        return self.kl_coefficient > 0 or "reference_logps" in self.loss_inputs

    @property
    def clip_range(self) -> tuple[float, float]:
        implied = self.implied
        return 1 - (self.clip_low or implied["clip_low"]), 1 + (self.clip_high or implied["clip_high"])

    @property
    def correction_mode(self) -> str:
        if self.correction.mode != "auto":
            return self.correction.mode
        return "direct" if self.loss_traits.direct else "token_truncate"

    @property
    def weight_range(self) -> tuple[float, float]:
        low, high = self.correction.implied.values()
        return low if self.correction.low is None else self.correction.low, self.correction.high or high

    @property
    def aggregation_mode(self) -> Aggregation:
        if self.name == "jepo":
            return "token_mean" if self.jepo.loss == "unnorm_jepo" else "seq_mean_token_mean"
        if self.aggregation != "auto":
            return self.aggregation
        own = self.loss_traits.aggregation
        return "constant" if self.advantage == "dr_grpo" and own == "token_mean" else own
