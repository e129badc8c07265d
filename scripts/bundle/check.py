"""Check that Rollstream trains correctly on this machine, and measure its learner. Needs no network."""

import argparse
import importlib.util
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from .steps import Report, Runner, Step

_NEEDS = "Run the bundle with a Python, 3.11 or later, that has torch and transformers."
_PYTEST = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
_NOT_PASSED_ON = re.compile(
    r"REDIS_URL|ROLLSTREAM_.*|PYTEST_.*|PYTHONDONTWRITEBYTECODE|(LOCAL_)?(RANK|WORLD_SIZE)"
)
_CACHES = (
    "CUDA_CACHE_PATH",
    "HF_HOME",
    "HYPOTHESIS_STORAGE_DIRECTORY",
    "PYTHONPYCACHEPREFIX",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
)


def plan(shapes: list[str], on_gpu: bool, models: Path) -> list[Step]:
    """The first of `shapes` goes through the pipeline, and all through the benchmark."""
    benchmark = ["-m", "benchmarks.speed.learner", "--only"]
    pipeline = ["-m", "scripts.bundle.pipeline", str(models / shapes[0]), "256" if on_gpu else "16"]
    learning = "tests/pipeline/test_learning.py::test_reward_rises_and_the_run_folder_is_complete"
    return [
        Step("models", ["-m", "scripts.bundle.models", str(models), *shapes], 2),
        Step("pipeline", pipeline, 3),
        Step("pipeline with LoRA", [*pipeline, "model.lora.rank=16", "learner.learning_rate=1e-4"], 3),
        Step("a tiny model learns", [*_PYTEST, learning], 2),
        *(
            Step(f"benchmark of {name}", [*benchmark, "efficiency", f"--model={models / name}"], 2)
            for name in shapes
        ),
        *([Step("benchmark of a long group", [*benchmark, "long_group"])] if on_gpu else []),
        Step("learner equals transformers", [*_PYTEST, "tests/policy/test_passes.py"], 2),
        Step("sampler equals learner", [*_PYTEST, "tests/families/test_transformers.py"], 3),
    ]


def environment(search_path: list[Path], scratch: Path) -> dict[str, str]:
    """Offline, apart from any run of the user's, and with everything that is written inside `scratch`."""
    env = {name: value for name, value in os.environ.items() if not _NOT_PASSED_ON.fullmatch(name)}
    env["PYTHONPATH"] = os.pathsep.join([*map(str, search_path), *filter(None, [env.get("PYTHONPATH")])])
    env |= {name: str(scratch / name.lower()) for name in _CACHES}
    switches = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    return env | dict.fromkeys([*switches, "PYTHONUNBUFFERED", "PYTHONUTF8"], "1") | {"TMPDIR": str(scratch)}


def check(report: Report, scratch: Path, deadline: float, only: str) -> None:
    from .packages import ROOT, WHEELS, MissingPackageError, choose_wheels, needed, unpack

    try:
        wheels = choose_wheels(needed(), WHEELS.glob("*.whl"), sys.path)
    except MissingPackageError as error:
        sys.exit(f"{error}\n{_NEEDS}")
    for wheel in wheels:
        unpack(wheel, scratch / "packages")
    runner = Runner(ROOT, scratch, environment([ROOT, scratch / "packages"], scratch))
    found = scratch / "machine.json"
    outcome = runner.run(["-m", "scripts.bundle.machine", str(found)], (deadline - time.monotonic()) / 2)
    report.outcomes["machine"] = outcome
    print(outcome.output, end="", flush=True)
    if not found.exists():
        report.write()
        return
    machine = json.loads(found.read_text())
    taken = ", ".join(" ".join(wheel.name.split("-")[:2]) for wheel in wheels)
    report.facts = machine["facts"] | {"Packages taken from the bundle": taken or "none"}
    steps = plan(machine["shapes"], machine["on_gpu"], scratch / "models")
    if not any(only in step.name for step in steps):
        sys.exit(f"--only: no step has '{only}' in its name. There are: {', '.join(s.name for s in steps)}.")
    runner.run_all([step for step in steps if step is steps[0] or only in step.name], deadline, report)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 gpu-bundle", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the report")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all steps together")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the steps with this in their names")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if sys.version_info < (3, 11) or not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        sys.exit(_NEEDS)
    report = Report(arguments.out)
    try:
        report.folder.mkdir(parents=True, exist_ok=True)
        (report.folder / "report.md").write_text("# Rollstream's check: did not start\n")
    except OSError as error:
        sys.exit(f"Cannot write to {report.folder}: {error.strerror}. Name another folder with --out.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("Stopped by a signal."))
    with tempfile.TemporaryDirectory(prefix="bundle-", ignore_cleanup_errors=True) as scratch:
        check(report, Path(scratch), deadline, arguments.only)
    print(f"{'Passed' if report.passed else 'FAILED'}. The report is {report.folder / 'report.md'}")
    sys.exit(0 if report.passed else 1)
