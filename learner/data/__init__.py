"""From data files to prompts."""

from .held_out import read_held_out
from .training import TrainingData

__all__ = ["TrainingData", "read_held_out"]
