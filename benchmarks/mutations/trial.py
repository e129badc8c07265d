"""A temporary copy of the source, and its tests with and without a break."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from .breaks import Break

ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("actors", "common", "learner", "rollstream")


class NoVerdict(Exception):
    """The tests cannot say whether they notice a break."""


def unmatched(root: Path, breaks: dict[str, Break]) -> list[str]:
    """What no longer fits the source."""
    faults = []
    for name, each in breaks.items():
        file, test_file = root / each.file, root / each.test.partition("::")[0]
        if (count := file.read_text().count(each.text) if file.exists() else 0) != 1:
            faults.append(f"{name}: {each.file} has {each.text!r} {count} times, not once")
        function = each.test.partition("::")[2].partition("[")[0]
        if not test_file.exists() or f"def {function}(" not in test_file.read_text():
            faults.append(f"{name}: there is no test {each.test}")
    return faults


class Copy:
    def __init__(self, folder: Path) -> None:
        self.root = folder.resolve() / "source"
        for name in (*_PACKAGES, "benchmarks", "tests"):
            shutil.copytree(ROOT / name, self.root / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", self.root)
        # Children inherit PYTHONPATH, which comes before the installed checkout. A skip would hide a break.
        self._env = os.environ | {
            "PYTHONPATH": str(self.root),
            "OMP_NUM_THREADS": "1",
            "ROLLSTREAM_REQUIRE_VLLM": "1",
        }
        code = f"import importlib.util\nfor name in {_PACKAGES}: print(importlib.util.find_spec(name).origin)"
        origins = self._python("-P", "-c", code).stdout.splitlines()
        if origins != [str(self.root / name / "__init__.py") for name in _PACKAGES]:
            raise NoVerdict(f"A child process imports {origins}, not the copy in {self.root}.")

    def check_unbroken(self, tests: Iterable[str]) -> None:
        result = self._pytest(*dict.fromkeys(tests))
        if result.returncode != pytest.ExitCode.OK:
            raise NoVerdict(f"The tests fail without any break:\n{result.stdout}{result.stderr}")

    def failure(self, change: Break) -> str | None:
        """How the test fails under the break, or None if it passes."""
        with self._broken(change):
            result = self._pytest(change.test)
        if result.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise NoVerdict(f"{change.test} does not run under its break:\n{result.stdout}{result.stderr}")
        return result.stdout if result.returncode else None

    @contextlib.contextmanager
    def _broken(self, change: Break) -> Iterator[None]:
        file = self.root / change.file
        whole = file.read_text()
        broken = whole.replace(change.text, change.replacement)
        compile(broken, file, "exec")  # any test would notice a syntax error
        _rewrite(file, broken)
        try:
            yield
        finally:
            _rewrite(file, whole)

    def _pytest(self, *tests: str) -> subprocess.CompletedProcess[str]:
        scratch = f"--basetemp={self.root.parent / 'tests'}"
        return self._python("-m", "pytest", "-q", "--exitfirst", "--tb=short", scratch, *tests)

    def _python(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=self.root, env=self._env, capture_output=True, text=True)


def _rewrite(file: Path, text: str) -> None:
    file.write_text(text)
    # Cached bytecode is trusted if the size and the second are the same, as after swapping two words.
    Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
