"""The shape of a model's attention, from a transformers text config, which may leave parts of it out."""

from typing import Any, NamedTuple


class Heads(NamedTuple):
    queries: int
    shared: int
    """Those of keys and values."""
    size: int


def heads_of(config: Any) -> Heads:
    queries = getattr(config, "num_attention_heads", 0)
    size = getattr(config, "head_dim", None) or config.hidden_size // max(queries, 1)
    return Heads(queries, getattr(config, "num_key_value_heads", None) or queries, size)


def cache_values(config: Any) -> int:
    """Keys and values that one token leaves in all layers."""
    heads = heads_of(config)
    return int(2 * config.num_hidden_layers * heads.shared * heads.size)
