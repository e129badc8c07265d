"""The model that the learner trains: forward and backward passes, optimiser, ranks and saved files."""

from .policy import Policy
from .schedule import learning_rate

__all__ = ["Policy", "learning_rate"]
