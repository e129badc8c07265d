"""The settings of a run: one module per section."""

from .load import build_config, dump_config, load_config
from .root import Config

__all__ = ["Config", "build_config", "dump_config", "load_config"]
