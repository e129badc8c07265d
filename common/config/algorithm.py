"""Settings of the update rule."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from .fields import Function, Section
from .priorzero import PriorZeroConfig

Aggregation = Literal["token_mean", "seq_mean_token_mean", "constant"]

WEIGHT_BOUNDS = {
    "token_truncate": (0.0, 2.0),
    "token_mask": (0.5, 5.0),
    "sequence_truncate": (0.0, 2.0),
    "sequence_mask": (0.5, 2.0),
}
LOSS_SETTINGS = {
    "ppo": ("clip_low", "clip_high", "dual_clip"),
    "gspo": ("clip_low", "clip_high"),
    "cispo": ("cispo_cap",),
    "drpo": ("drpo_delta",),
}


def refuse_changes(section: Section, names: Sequence[str], reason: str, prefix: str = "algorithm") -> None:
    """Settings are compared with their defaults, because a dumped config names every one."""
    implied = getattr(section, "implied", {})
    for name in names:
        default = type(section).model_fields[name].default
        if getattr(section, name) not in (default, implied.get(name, default)):
            raise ValueError(f"{prefix}.{name} would have no effect: {reason}")


class CorrectionConfig(Section):
    mode: Literal[
        "auto", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "direct", "none"
    ] = "auto"
    """How the sampler's log-probs correct the loss. `auto`: `direct` for CISPO and DRPO, else the first."""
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


class JepoConfig(Section):
    marker: str = Field("<answer>", min_length=1)
    """The text that ends the chain of thought."""
    split: Function | None = None
    """In place of the marker: a function from a completion's text to its chain (a prefix), or `None`."""
    before_reference: str | None = None
    """Text between the marker and the reference. Default: by the marker, nothing, a space or a blank line."""
    after_reference: str | None = None
    """Text between the reference and the end token. Default: what closes a marker such as `<answer>`."""
    missing_marker: Literal["append", "leave_out"] = "append"
    """What becomes of a chain without the marker. It takes the format penalty either way."""
    bound: Literal["multi_sample", "single_sample"] = "multi_sample"
    """The lower bound on the reference's log-likelihood that is raised."""
    loss: Literal["unnorm_jepo", "norm_jepo"] = "unnorm_jepo"
    """`norm_jepo` divides each chain's terms by its length."""
    supervised_weight: float = Field(0.01, ge=0)
    """Weight of the reference's own log-likelihood. Use 1 for long references, such as proofs."""
    format_weight: float = Field(1.0, ge=0)
    """Weight of the advantage for writing the marker."""
    max_chain_weight: float = Field(2.0, ge=1)
    """A stale chain's weight stays within this factor of its group's geometric mean."""
    hybrid: bool = False
    """Use JEPO only on groups where no completion earned a reward above 0, and the rewards on the others."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.marker.strip() or self.marker.endswith(" "):
            raise ValueError(
                "the marker is blank or ends in a space, which a tokenizer joins to the model's own answer; "
                "move the space to before_reference"
            )
        if self.split:
            refuse_changes(self, ["marker"], "the split function takes its place", "algorithm.jepo")
        return self

    @property
    def around_reference(self) -> tuple[str, str]:
        """The texts before and after the reference."""
        if self.split:
            before, after = "", ""
        elif tag := re.search(r"<(/?)([\w-]+)>$", self.marker):
            before, after = ("\n\n", "") if tag[1] else ("", f"</{tag[2]}>")
        elif self.marker[-1] in "{[(":
            before, after = "", {"{": "}", "[": "]", "(": ")"}[self.marker[-1]]
        else:
            before, after = "" if self.marker[-1].isspace() else " ", ""
        return (
            before if self.before_reference is None else self.before_reference,
            after if self.after_reference is None else self.after_reference,
        )


class AlgorithmConfig(Section):
    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ("gamma", "lam", "critic"), "there is no critic, and rewards are not discounted"
    )

    name: Literal["grpo", "gdpo", "jepo", "priorzero"] = "grpo"
    """The update rule."""
    max_staleness: int = Field(4, ge=0)
    """The most versions by which a trained group may lag. 0 is synchronous, on-policy training."""
    advantage: Literal["grpo", "dr_grpo", "rloo", "reinforce", "batch_scaled", "reward_to_go"] = "grpo"
    """How the sum of the rewards becomes an advantage. GDPO has its own way."""
    redistribution: Literal["none", "explicit", "implicit"] = "none"
    """Favour early tokens, by spreading the reward over the tokens or by fading the advantage."""
    loss: Literal["ppo", "cispo", "gspo", "drpo"] = "ppo"
    """The loss of one token."""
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
    aggregation: Literal["auto"] | Aggregation = "auto"
    """`auto`: `seq_mean_token_mean` for GSPO, `constant` for Dr. GRPO and DRPO, else `token_mean`."""
    updates_per_step: int = Field(1, ge=1)
    """Optimiser updates in a step, each on its own share of the groups."""
    correction: CorrectionConfig = CorrectionConfig()
    """The correction for completions that older weights sampled."""
    kl_weight: float | None = Field(None, ge=0)
    """Weight of the KL penalty to the starting model. Default: 0, or 0.001 for JEPO."""
    kl_estimator: Literal["weighted_k3", "k3", "k2"] = "weighted_k3"
    """How the KL penalty is estimated from the sampled tokens."""
    entropy_weight: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    truncated_reward: Literal["zero", "keep", "soft"] = "keep"
    """What a completion that hit the length limit earns."""
    soft_buffer: int | None = Field(None, ge=1)
    """The `soft` penalty grows over this many last tokens before the limit. Default: a fifth of the limit."""
    soft_penalty: float = Field(1.0, gt=0)
    """The `soft` penalty at the limit."""
    soft_reward: str | None = None
    """Under GDPO with several rewards, the one that takes the `soft` penalty."""
    mask_truncated: bool = False
    """Leave truncated completions out of the loss. Their rewards still count in the group's statistics."""
    dynamic_sampling: bool = False
    """Drop groups without signal and sample others in their place."""
    dynamic_sampling_batches: int = Field(10, ge=1)
    """After dropping this many batches' worth in one step, train on what there is."""
    jepo: JepoConfig = JepoConfig()
    """Settings of `name: jepo`."""
    priorzero: PriorZeroConfig = PriorZeroConfig()
    """Settings of `name: priorzero`."""

    @property
    def trains_on_rewards(self) -> bool:
        return self.name != "jepo" or self.jepo.hybrid

    @property
    def implied(self) -> dict[str, Any]:
        """What the settings whose default depends on others are when they are left unset."""
        low, high = (3e-4, 4e-4) if self.loss == "gspo" else (0.2, 0.28)
        return {
            "clip_low": low,
            "clip_high": high,
            "kl_weight": 1e-3 if self.name == "jepo" else 0.0,
            "aggregation": self.model_copy(update={"aggregation": "auto"}).aggregation_mode,
        }

    @property
    def kl_coefficient(self) -> float:
        return float(self.implied["kl_weight"]) if self.kl_weight is None else self.kl_weight

    @property
    def needs_reference(self) -> bool:
        """Whether a frozen model must be loaded for the KL penalty."""
        return self.kl_coefficient > 0

    @property
    def clip_range(self) -> tuple[float, float]:
        implied = self.implied
        return 1 - (self.clip_low or implied["clip_low"]), 1 + (self.clip_high or implied["clip_high"])

    @property
    def correction_mode(self) -> str:
        if self.correction.mode != "auto":
            return self.correction.mode
        return "direct" if self.loss in ("cispo", "drpo") else "token_truncate"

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
        if self.loss == "gspo":
            return "seq_mean_token_mean"
        return "constant" if self.advantage == "dr_grpo" or self.loss == "drpo" else "token_mean"
