"""The sign of life that a container's health check reads."""

import os
import time
from pathlib import Path

STUCK_AFTER_S = 3600
"""Longer than any step, checkpoint or engine start."""


def report_health(last_progress: float | None = None) -> None:
    """Touch the health file, unless the role has long stood still."""
    if last_progress is not None and time.monotonic() - last_progress > STUCK_AFTER_S:
        return
    if path := os.environ.get("ROLLSTREAM_HEALTH_FILE"):
        Path(path).touch()
