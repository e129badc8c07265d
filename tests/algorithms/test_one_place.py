"""An algorithm is named only in its own file or folder, in the settings, and in the table of algorithms."""

import re
from pathlib import Path

import pytest

from learner.algorithms import ALGORITHMS

ROOT = Path(__file__).resolve().parents[2]
SETTINGS = ("common/config/", "rollstream/starter.py")  # the second writes a user's first config
REGISTRY = "learner/algorithms/__init__.py"
BUILT_ON = {"grpo": ["gdpo", "jepo", "sft", "distill"]}
"""These are subclasses of GRPO, or are combined with one."""


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_other_source_file_names_it(name):
    own = (f"learner/algorithms/{each}" for each in [name, *BUILT_ON.get(name, [])])
    allowed = (*SETTINGS, REGISTRY, *own)
    files = {
        str(path.relative_to(ROOT)): path
        for package in ("actors", "common", "learner", "rollstream")
        for pattern in ("*.py", "*.js")
        for path in (ROOT / package).rglob(pattern)
    }
    naming = [file for file, path in files.items() if re.search(name, path.read_text(), re.IGNORECASE)]
    assert REGISTRY in naming
    assert [file for file in naming if not file.startswith(allowed)] == []
