"""The update rules: from scored groups to a gradient."""

from .algorithm import Algorithm, HeldOut, StepResult

__all__ = ["Algorithm", "HeldOut", "StepResult"]
