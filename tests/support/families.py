"""The model families that are tested on both sides, as tiny random models. docs/models.md lists them."""

from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import _SHAPE, BOS, EOS, tiny_tokenizer


class Family(NamedTuple):
    title: str
    kind: str
    learner: str
    """The path that the learner takes."""
    engine: str
    """The path that the transformers engine takes."""
    config: dict
    """What its config needs beside the common shape. With `outer`, this is the text config."""
    outer: dict | None = None
    """For a multimodal checkpoint: the rest of its config."""
    on_vllm: bool = True


ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}

# fmt: off
FAMILIES = {
    "llama": Family("Llama, SmolLM2", "dense", "fast", "fast", {}),
    "qwen2": Family("Qwen2.5", "dense", "fast", "fast", {}),
    "qwen3": Family("Qwen3", "dense", "fast", "fast", {}),
    "gpt2": Family("GPT-2", "dense", "fast", "fast", {"num_key_value_heads": None, "head_dim": None}),
    "phi3": Family("Phi-3, Phi-4", "dense, LongRoPE", "fast", "fast",
                   {"original_max_position_embeddings": 24, "rope_parameters": LONGROPE}),
    "granite": Family("Granite 3", "dense, scaled logits", "fast", "fast", {"logits_scaling": 2.0}),
    "mistral": Family("Mistral", "sliding window", "fast", "fast", {"sliding_window": 8}),
    "olmo3": Family("OLMo 3", "sliding window", "fast", "fast", ALTERNATING),
    "gemma2": Family("Gemma 2", "capped attention", "plain", "fast", ALTERNATING | {
        "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 4}),
    "gemma3_text": Family("Gemma 3", "sliding window", "fast", "fast", ALTERNATING),
    "gemma4_text": Family("Gemma 4", "shared keys, heads of two sizes", "fast", "fast", ALTERNATING | {
        "num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "global_head_dim": 64,
        "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0}),
    "mixtral": Family("Mixtral", "experts", "fast", "fast", LOCAL_EXPERTS),
    "qwen3_moe": Family("Qwen3 MoE", "experts", "fast", "fast", EXPERTS),
    "glm4_moe": Family("GLM-4.5", "experts", "fast", "fast", ROUTED),
    "gpt_oss": Family("gpt-oss", "experts, attention sinks", "plain", "fast", ALTERNATING | LOCAL_EXPERTS,
                      on_vllm=False),
    "deepseek_v3": Family("DeepSeek-V3", "experts, latent attention", "fast", "fast", ROUTED | {
        "num_key_value_heads": 2, "head_dim": None, "kv_lora_rank": 512, "q_lora_rank": 32,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64, "topk_method": "noaux_tc",
        "scoring_func": "sigmoid"}),
    "qwen3_5_text": Family("Qwen3.5", "linear attention", "plain", "plain", QWEN3_5),
    "qwen3_next": Family("Qwen3-Next", "linear attention, experts", "plain", "plain",
                         DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "lfm2": Family("LFM2", "convolutions", "plain", "plain", {
        "layer_types": ["conv", "full_attention"], "conv_dim": 64, "block_dim": 64}),
    "granitemoehybrid": Family("Granite 4", "Mamba, experts", "plain", "plain", MAMBA | LOCAL_EXPERTS | {
        "layer_types": ["mamba", "attention"], "shared_intermediate_size": 64}),
    "gemma3": Family("Gemma 3 with images", "multimodal", "fast", "fast", ALTERNATING, {
        "vision_config": TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4,
        "image_token_index": 258, "boi_token_index": 259, "eoi_token_index": 260}),
    "qwen3_5": Family("Qwen3.5 with images", "multimodal, linear attention", "plain", "plain", QWEN3_5,
                      {"vision_config": QWEN_TOWER}),
    "qwen3_vl": Family("Qwen3-VL", "multimodal", "fast", "fast",
                       {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}},
                       {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}}),
    "mistral3": Family("Mistral Small 3", "multimodal", "fast", "fast", {"model_type": "mistral"}, {
        "vision_config": TOWER | {"image_size": 28, "patch_size": 14, "head_dim": 32},
        "image_token_index": 258}),
}
# fmt: on


def make_family(folder, name, family=None, *, seed=0, dtype=torch.float32, **config):
    """Save a random model of the family, as its makers' checkpoints are laid out, and return its folder."""
    family, tokenizer = family or FAMILIES[name], tiny_tokenizer()
    # Weights larger than the default, so that a wrong mask or position changes the log-probs clearly.
    common = {"vocab_size": 264, "initializer_range": 0.1, "tie_word_embeddings": True}
    text = _SHAPE | common | family.config | config
    text = {key: value for key, value in text.items() if value is not None}
    text |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    if family.outer is None:
        auto, settings = AutoModelForCausalLM, text
    else:
        outer = {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
        auto, settings = AutoModelForImageTextToText, outer | family.outer
    torch.manual_seed(seed)
    auto.from_config(AutoConfig.for_model(name, **settings)).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
