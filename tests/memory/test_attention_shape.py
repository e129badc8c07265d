"""The shape of attention, against what each family's own cache holds."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from common.attention_shape import Heads, attention_layers, cache_values

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": GROUPED,
    "gpt_bigcode": {},
    "gemma4_text": GROUPED
    | {
        "global_head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 64,
    },
    "qwen3_5_text": GROUPED | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"] * 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "first_k_dense_replace": 4,
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_cache_values_are_what_the_models_own_cache_holds(family):
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config)
        cache = model(torch.ones(1, 3, dtype=torch.long), use_cache=True).past_key_values
    filled = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert 3 * cache_values(config) == sum(layer.keys.numel() + layer.values.numel() for layer in filled) > 0


def test_layers_keep_their_own_heads_and_windows():
    config = transformers.AutoConfig.for_model("gemma4_text", **SMALL, **FAMILIES["gemma4_text"])
    layers = attention_layers(config)
    assert [(layer.heads.size, layer.window) for layer in layers] == [(16, 512), (32, None)] * 2
    assert layers[1].heads == Heads(4, 2, 32)


def test_every_family_of_transformers_has_a_shape():
    families = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"musicgen", "musicgen_melody"}  # have no defaults
    configs = {family: transformers.AutoConfig.for_model(family) for family in families}
    values = {family: cache_values(config) for family, config in configs.items()}
    assert values["mamba2"] == 0
    assert values["gemma3"] == values["gemma3_text"] == 2 * 26 * 4 * 256
