"""The update rules: from scored groups to a gradient."""

from .algorithm import Algorithm, StepResult

__all__ = ["Algorithm", "StepResult"]
