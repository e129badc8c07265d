"""Running a run's rewards on completions."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .scorer import Scorer

__all__ = ["Scorer"]


def __getattr__(name: str) -> Any:
    # Child processes import this package too, and start far sooner without the scorer's libraries.
    if name == "Scorer":
        from .scorer import Scorer

        return Scorer
    raise AttributeError(name)
