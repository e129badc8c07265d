"""A stand-in for nvidia-smi, and the shapes of real models, whose configs the tests cannot download."""

import sys

from transformers import AutoConfig

from learner.policy.model_info import ModelInfo

CARDS = {
    "T4": ("Tesla T4", 15360, "7.5"),
    16: ("NVIDIA RTX A4000", 16376, "8.6"),
    24: ("NVIDIA L4", 23034, "8.9"),
    48: ("NVIDIA L40S", 46068, "8.9"),
    80: ("NVIDIA H100 80GB HBM3", 81559, "9.0"),
}
"""Name, MiB and compute capability, by the size that a card is sold as."""


def _shape(family, vocabulary, hidden, inner, layers, heads, shared, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": shared}
    return family, {"tie_word_embeddings": True, "max_position_embeddings": 32768, **sizes, **counts, **more}


SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _shape("llama", 49152, 576, 1536, 30, 9, 3),
    "HuggingFaceTB/SmolVLM-256M-Instruct": (
        "idefics3",
        {
            "text_config": {"model_type": "llama", **_shape("llama", 49280, 576, 1536, 30, 9, 3)[1]},
            "vision_config": {
                "hidden_size": 768,
                "num_attention_heads": 12,
                "image_size": 512,
                "patch_size": 16,
            },
            "scale_factor": 4,
            "pad_token_id": None,
        },
    ),
    "Qwen/Qwen2.5-1.5B-Instruct": _shape("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "Qwen/Qwen3-0.6B": _shape("qwen3", 151936, 1024, 3072, 28, 16, 8, head_dim=128),
    "Qwen/Qwen3-1.7B": _shape("qwen3", 151936, 2048, 6144, 28, 16, 8, head_dim=128),
    "Qwen/Qwen3-4B-Base": _shape("qwen3", 151936, 2560, 9728, 36, 32, 8, head_dim=128),
    "Qwen/Qwen3-32B": _shape(
        "qwen3", 151936, 5120, 25600, 64, 64, 8, head_dim=128, tie_word_embeddings=False
    ),
}


def real_config(name):
    family, shape = SHAPES[name]
    return AutoConfig.for_model(family, **shape)


def real_info(name):
    config = real_config(name)
    return ModelInfo(None, config, [0], config.get_text_config().max_position_embeddings)


def write_nvidia_smi(folder, size, count=1):
    """It answers `--query-gpu` for `count` cards, in the real one's format."""
    name, memory, capability = CARDS.get(size, size)
    fields = {"name": name, "memory.total": f"{memory} MiB", "compute_cap": capability}
    script = folder / "nvidia-smi"
    script.write_text(
        f"#!{sys.executable} -IS\n"
        "import sys\n"
        f"for index in range({count}):\n"
        f"    values = {fields!r} | {{'index': str(index), 'uuid': f'GPU-{{index}}abc'}}\n"
        "    print(', '.join(values[field] for field in sys.argv[1].partition('=')[2].split(',')))\n"
    )
    script.chmod(0o755)
    return folder
