"""The config that several benchmarks start from."""

from pathlib import Path

QUICK_START = Path(__file__).resolve().parents[1] / "examples" / "arithmetic" / "config.yaml"
