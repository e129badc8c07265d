"""Comparing the engine's log-probs with the learner's, on the same weights.

An engine that computes another function still samples fluent text, and training on it draws a plausible
curve. So each generator is compared twice: as it started, and after it has swapped in other weights.
"""

import numpy as np
import structlog

from actors.engines.interface import Engine
from common.errors import InputError
from common.messages import Settings
from common.weights.format import Announcement

log = structlog.get_logger()

_ROUNDING = {"float32": 0.01, "bfloat16": 0.2}
"""The largest mean difference in a token's log-prob that rounding can explain."""
_COMPARISONS = 2


class Comparison:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings, self._engine = settings, engine
        self._agreed: set[str] = set()
        """The digests of the weights that have passed."""

    @property
    def is_wanted(self) -> bool:
        return len(self._agreed) < _COMPARISONS

    async def make(self, weights: Announcement) -> None:
        """Raise `InputError` if the engine, which must hold these weights, is too far from their probe."""
        if weights.probe is None or weights.digest in self._agreed or not self.is_wanted:
            return
        world_model = self._settings.config.algorithm.needs.world_model
        if self._agreed and world_model and weights.version <= world_model.warmup_steps:
            return  # the language model has not changed yet, so this would say nothing about a swap
        # A resumed learner may allow longer texts than this generator, which is about to rejoin.
        context, images = weights.probe.context, weights.probe.images
        if (room := self._settings.context_length - 1 - len(context)) < 2:
            return
        token_ids = np.array(weights.probe.token_ids[:room], np.int32)
        prompt = np.array([*context, token_ids[0]], np.int32)
        (scored,) = await self._engine.score(prompt, [token_ids[1:]], images=images)
        gap = float(np.abs(scored.sampler_logps - weights.probe.log_probs[: len(token_ids) - 1]).mean())
        limit = self._settings.config.generator.max_logprob_gap or _ROUNDING[self._settings.dtype]
        if not gap <= limit:
            raise InputError(
                f"The {self._engine.name} engine and the learner disagree on the weights of version "
                f"{weights.version}: their log-probs differ by {gap:.2g} a token, and the limit is "
                f"{limit:g}. {self._likely_cause()} To train all the same, raise generator.max_logprob_gap."
            )
        self._agreed.add(weights.digest)
        log.info("sampler and learner agree", version=weights.version, logprob_gap=float(f"{gap:.2g}"))

    def _likely_cause(self) -> str:
        config = self._settings.config
        other = "transformers" if self._engine.name == "vllm" else "vllm"
        if self._agreed:
            part = "the adapter" if config.model.lora else "new weights"
            return (
                f"They agreed before, so a swap may load only part of {part}; try generator.engine={other}."
            )
        if kernels := config.model.kernel_options:
            return f"Probably the sampler does not follow model.options.{min(kernels)}; remove it."
        if self._engine.name == "vllm":
            options = ", or an option in generator.vllm changes it" if config.generator.vllm else ""
            return f"Probably vLLM computes this model in another way{options}; try generator.engine={other}."
        if self._settings.dtype == "bfloat16":
            return "Probably this model is very sensitive to rounding; try model.dtype=float32."
        return "Check that both machines have the same version of transformers, and of the model's own code."
