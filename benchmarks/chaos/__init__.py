"""Faults injected into a real run: `python -m benchmarks.chaos`. See docs/operations.md."""
