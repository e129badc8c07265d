"""Models with the shapes of real ones and random weights, and a tokenizer that fills their vocabulary."""

import itertools
import string
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-1.7B": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "Qwen3-0.6B": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "SmolLM2-135M": _SMOLLM2 | {"num_hidden_layers": 30},
    "SmolLM2-2-layers": _SMOLLM2 | {"num_hidden_layers": 2},
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def shapes_for(gpu_gib: float) -> list[str]:
    """The first fits on the card with a generator beside its learner, and the others without."""
    if gpu_gib >= 70:
        return ["Qwen3-0.6B", "Qwen3-1.7B"]
    if gpu_gib >= 38:
        return ["Qwen3-0.6B"]
    return ["SmolLM2-135M" if gpu_gib >= 14 else "SmolLM2-2-layers"]


def make_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE whose longer tokens are the runs of two and three letters or digits."""
    tokens = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = string.ascii_letters + string.digits
    runs = ("".join(run) for length in (2, 3) for run in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(runs, size - len(tokens)))
    vocabulary = {token: index for index, token in enumerate(tokens + merged)}
    core = Tokenizer(models.BPE(vocabulary, [(token[:-1], token[-1]) for token in merged]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=tokens[0], chat_template=_CHAT_TEMPLATE)


def make_model(folder: Path, shape: dict[str, Any]) -> None:
    ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(**shape, **ids, tie_word_embeddings=True, max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    print(f"{folder.name}: {model.num_parameters() / 1e6:,.0f} million random weights")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        make_model(Path(sys.argv[1], name), SHAPES[name])
