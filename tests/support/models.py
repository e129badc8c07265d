"""Tiny real models with a byte-level tokenizer, made on the spot."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS = 0, 1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# vLLM's CPU attention needs a head size of at least 32.
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": _SHAPE,
    "qwen3": _SHAPE,
    "gemma3_text": {
        **_SHAPE,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 32,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 512},
}


def tiny_tokenizer(chat=True, alphabet=None):
    """One token per byte, or per character of `alphabet`. It adds BOS, and its pad is EOS."""
    characters = sorted(pre_tokenizers.ByteLevel.alphabet()) if alphabet is None else list(alphabet)
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *characters])}
    core = Tokenizer(models.BPE(vocabulary, []))
    if alphabet is None:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel() if alphabet is None else decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def make_tiny_model(folder, family="llama", *, chat=True, alphabet=None, seed=0, **config):
    """Save a random model, with tied embeddings unless told otherwise, and return its folder."""
    tokenizer = tiny_tokenizer(chat, alphabet)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    settings = {**FAMILIES.get(family, _SHAPE), **ids, "tie_word_embeddings": True, **config}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_tiny_encoder(folder, seed=0):
    """A random BERT, which reads 64 bytes at a time."""
    tokenizer = tiny_tokenizer(chat=False)
    shape = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", vocab_size=len(tokenizer), max_position_embeddings=64, **shape)
    torch.manual_seed(seed)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_model_with_vision_tower(folder):
    tokenizer = tiny_tokenizer()
    size = len(tokenizer)
    text = {**FAMILIES["gemma3_text"], "vocab_size": size + 3, "eos_token_id": EOS, "pad_token_id": None}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text,
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=size,
        boi_token_index=size + 1,
        eoi_token_index=size + 2,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


DIGITS_AND_LETTERS = string.digits + string.ascii_lowercase + " +-=:"
