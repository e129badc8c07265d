"""The GPU bundle's parts. Building it needs a package index, and running it takes minutes."""

import json
import os
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
from packaging.requirements import Requirement

from scripts.bundle import build, check, pipeline
from scripts.bundle.models import SHAPES, make_tokenizer, shapes_for
from scripts.bundle.packages import MissingPackageError, choose_wheels, unpack
from scripts.bundle.steps import Report, Runner, Step
from tests.support.waiting import wait_for

BUNDLED = {"model 2": ["core==2"], "core 2": [], "tool 2": ["model", "fast; extra == 'fast'"], "fast 1": []}


def make_wheel(folder, package, requires, tag="py3-none-any"):
    name, version = package.split()
    path = folder / f"{name}-{version}-{tag}.whl"
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
    return path


def chosen(tmp_path, wanted, installed):
    for package, requires in installed.items():
        unpack(make_wheel(tmp_path, package, requires, "py2-none-any"), tmp_path / "site")
    wheels = [make_wheel(tmp_path, *each) for each in BUNDLED.items()]
    found = choose_wheels([*map(Requirement, wanted)], wheels, [str(tmp_path / "site")])
    return [wheel.name.partition("-")[0] for wheel in found]


@pytest.mark.parametrize(
    ("wanted", "installed", "expected"),
    [
        (["tool"], {}, ["core", "model", "tool"]),
        (["tool[fast]"], {"model 1": ["core==1"], "core 1": []}, ["fast", "tool"]),
        (["model>=2"], {"model 1": ["core==1"], "core 1": []}, ["core", "model"]),
        (["model", "core>=2"], {"model 1": ["core==1"], "core 1": []}, ["core", "model"]),
        (["torch>=2.11"], {"torch 2.11.0a0+nv": ["triton"]}, []),
    ],
)
def test_only_what_is_missing_or_too_old_comes_from_the_bundle(tmp_path, wanted, installed, expected):
    assert chosen(tmp_path, wanted, installed) == expected


@pytest.mark.parametrize(
    ("wanted", "installed", "message"),
    [
        (["torch>=2.11"], {"torch 2.9": []}, "needs torch>=2.11, and this Python has version 2.9"),
        (["torch"], {}, "has none"),
        (["torch", "core>=2"], {"torch 3": ["core<2"], "core 1": []}, "torch needs core<2"),
    ],
)
def test_a_package_that_the_bundle_cannot_supply_is_named(tmp_path, wanted, installed, message):
    with pytest.raises(MissingPackageError, match=message):
        chosen(tmp_path, wanted, installed)


def test_wheels_for_another_python_are_refused_with_the_command_that_builds_the_right_ones(tmp_path):
    wheel = make_wheel(tmp_path, "core 2", [], "cp38-cp38-manylinux2014_x86_64")
    with pytest.raises(MissingPackageError, match=f"BUNDLE_PYTHON=3.{sys.version_info.minor}"):
        choose_wheels([Requirement("core")], [wheel], [])


def test_a_step_that_fails_or_hangs_is_reported_and_the_later_ones_run(tmp_path):
    hang = (
        "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, flush=True); subprocess.os.wait()"
    )
    steps = [
        Step("fails", ["-c", "1 / 0"], 100),
        Step("hangs", ["-c", hang], 8),
        Step("works", ["-c", "print('the figure')"], 592),
    ]
    report = Report(tmp_path, {"GPU": "Card 9000"})
    Runner(tmp_path, tmp_path, dict(os.environ)).run_all(steps, time.monotonic() + 600, report)
    results = [outcome.result for outcome in report.outcomes.values()]
    assert results == ["FAILED with status 1", "FAILED: out of time", "passed"] and not report.passed
    text = (tmp_path / "report.md").read_text()
    assert all(part in text for part in ("check: FAILED", "Card 9000", "ZeroDivisionError", "the figure"))
    left = int(report.outcomes["hangs"].output.split()[0])
    wait_for(
        lambda: not psutil.pid_exists(left) or psutil.Process(left).status() == "zombie", "the child to end"
    )


def test_the_copied_source_starts_by_itself_and_holds_what_each_step_names(tmp_path):
    build.copy_source(tmp_path)
    result = subprocess.run([sys.executable, "-E", tmp_path, "--help"], capture_output=True, text=True)
    assert "--minutes" in result.stdout, result.stderr
    assert not list(tmp_path.glob("*/**/__pycache__"))
    for step in check.plan(shapes_for(80), True, tmp_path):
        _, module, *rest = step.arguments
        file, _, test = (rest[-1] if module == "pytest" else f"{module.replace('.', '/')}.py").partition("::")
        assert test in (tmp_path / file).read_text()


def test_the_steps_see_nothing_of_the_users_own_run(tmp_path, monkeypatch):
    for name in ("REDIS_URL", "ROLLSTREAM_RUN", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "2")
    env = check.environment([tmp_path], tmp_path)
    assert not {"REDIS_URL", "ROLLSTREAM_RUN", "WORLD_SIZE"} & env.keys()
    assert env["CUDA_VISIBLE_DEVICES"] == "2"


def test_the_tokenizer_fills_the_largest_vocabulary():
    size = max(shape["vocab_size"] for shape in SHAPES.values())
    tokenizer = make_tokenizer(size)
    assert len(tokenizer) == size and len(tokenizer.decode(size - 1)) == 3
    assert tokenizer.decode(tokenizer.encode("Count on from 12, señor.")) == "Count on from 12, señor."


@pytest.mark.parametrize(
    ("change", "fault"),
    [({}, None), ({pipeline.GAP: 0.2}, "gap"), ({"grad_norm": 0}, "gradient")],
)
def test_a_run_that_ends_well_fails_the_check_if_its_figures_are_wrong(tmp_path, change, fault):
    groups = pipeline.STEPS * pipeline.GROUPS
    (tmp_path / "summary.json").write_text(json.dumps({"ledger": {"issued": groups, "trained": groups}}))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").touch()
    step = {pipeline.GAP: 0.01, "grad_norm": 1.0, "weights/changed_share": 0.1}
    found = pipeline.faults(tmp_path, [step] * (pipeline.STEPS - 1) + [step | change], "bfloat16")
    assert [fault in claim for claim in found] == [True] * bool(fault)
