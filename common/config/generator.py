"""Settings of the generators."""

from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import Field, field_validator

from .fields import Options, Section

# Patterns of vLLM's engine arguments, by the reason for refusing them.
_REFUSED_VLLM_OPTIONS = {
    "the sampler's log-probs would no longer be those of the learner's model": (
        "logprobs_mode max_logprobs *quantization* kv_cache_dtype* spec_* speculative_* logits_processors "
        "*generation_config watermark_config masked_token_ids disable_sliding_window diffusion_config"
    ),
    "the learner sends the model; set it under `model`": (
        "model model_weights tokenizer hf_* *revision dtype trust_remote_code load_format config_format "
        "model_loader_extra_config ignore_patterns runner convert *lora*"
    ),
    "each generator gets a seed of its own from run.seed": "seed",
    "it follows from data.max_prompt_tokens and sampling.max_new_tokens": "max_model_len",
    "start more generators instead": "data_parallel_* enable_elastic_ep",
    "set generator.max_completions instead": "max_num_seqs max_num_queued_*",
    "swapping weights depends on it": (
        "worker_cls worker_extension_cls weight_transfer_config kv_transfer_config stream_interval"
    ),
}


class GeneratorConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """The inference engine. `auto` is vLLM if it is installed and can run the model."""
    replicas: int = Field(1, ge=0)
    """How many generators `rollstream run` starts."""
    max_completions: int | None = Field(None, ge=1)
    """Completions that one generator samples at once. Default: what suits its engine and device."""
    recompute_cache: bool = False
    """After a weight update, recompute the KV cache of unfinished completions with the new weights."""
    max_logprob_gap: float | None = Field(None, gt=0)
    """The largest mean log-prob gap to the learner in the start-up check. Default: 0.2; 0.01 in float32."""
    task_timeout_s: float = Field(3600, gt=0)
    """Seconds to sample one prompt's completions. After a time-out it is retried once, then dropped."""
    vllm: Options = Field(default_factory=dict)
    """vLLM's engine arguments. Those that would make its log-probs wrong are refused."""

    @field_validator("vllm")
    @classmethod
    def refuse_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        for key in options:
            for reason, patterns in _REFUSED_VLLM_OPTIONS.items():
                if any(fnmatchcase(key.replace("-", "_"), pattern) for pattern in patterns.split()):
                    raise ValueError(f"'{key}' is not supported: {reason}")
        return options
