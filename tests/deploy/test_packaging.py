import ast
import importlib.metadata
import re
import runpy
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.compose import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PACKAGES = ("actors", "common", "learner", "rollstream")


def pins(name):
    lines = [line for line in (ROOT / "requirements" / name).read_text().splitlines() if line[0] != "#"]
    found = [re.fullmatch(r"([\w.-]+)==([\w.]+)( ; .*)?", line) for line in lines]
    assert all(found), "a pin names a host, a path or a local build"
    return [match.group(1, 2) for match in found]


@pytest.mark.parametrize("file", ["cpu.txt", "cuda.txt"])
def test_every_range_has_a_pin_within_it(file):
    pinned = [(name.removesuffix("-cpu"), version) for name, version in pins(file)]
    unpinned = ("mlflow", "textworld")
    extras = [wanted for extra, ranges in EXTRAS.items() if extra not in unpinned for wanted in ranges]
    for wanted in map(Requirement, [*PROJECT["dependencies"], *extras]):
        versions = [version for name, version in pinned if name == canonicalize_name(wanted.name)]
        assert versions and all(version in wanted.specifier for version in versions), f"{wanted}: make pins"


def test_the_wheel_takes_every_file_of_the_page():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    taken = {path for pattern in patterns["rollstream"] for path in (ROOT / "rollstream").glob(pattern)}
    files = set((ROOT / "rollstream" / "dashboard" / "static").rglob("*"))
    assert files <= taken and "LICENSE" in {path.name for path in files}


def test_the_images_have_the_pinned_vllm():
    text = "".join(path.read_text() for path in [ROOT / "Dockerfile", *ROOT.glob("compose*.yaml")])
    assert set(re.findall(r"vllm-openai(?:-cpu)?:v([\d.]+)", text)) == {dict(pins("cuda.txt"))["vllm"]}


def test_every_imported_package_is_declared():
    ranges = [*PROJECT["dependencies"], *(r for extra, rs in EXTRAS.items() if extra != "dev" for r in rs)]
    declared = {canonicalize_name(Requirement(text).name) for text in ranges}
    declared.add("verifiers")  # it conflicts with our libraries, so it lives in `environment.venv`
    providers = importlib.metadata.packages_distributions()
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        for module in {name.partition(".")[0] for name in modules} - {*PACKAGES, *sys.stdlib_module_names}:
            names = {canonicalize_name(name) for name in [module, *providers.get(module, [])]}
            assert names & declared, f"{file} imports {module}, which pyproject.toml does not list"


@pytest.mark.parametrize(
    ("nvidia_smi", "chosen", "expected"),
    [
        ("echo 580.65.06", "", "cuda"),
        ("echo 580.65.06", "cpu", "cpu"),
        ("echo 'No devices'; exit 6", "", "cpu"),
    ],
)
def test_the_set_up_takes_cuda_only_where_a_gpu_answers(tmp_path, monkeypatch, nvidia_smi, chosen, expected):
    choose = runpy.run_path(str(ROOT / "scripts" / "install.py"))["choose_accelerator"]
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ACCELERATOR", chosen)
    monkeypatch.setattr(sys, "platform", "linux")
    assert choose() == expected
