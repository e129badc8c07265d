"""The memory plan: what a run needs, what the machine has, and the settings that make the two fit.

It reads no weights and no free memory, so equal settings on one machine always get the same plan.
"""

from .choice import Plan, plan_memory
from .machine import Machine, read_machine
from .refusal import refuse_what_cannot_fit

__all__ = ["Machine", "Plan", "plan_memory", "read_machine", "refuse_what_cannot_fit"]
