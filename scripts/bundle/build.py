"""Build the bundle: the project's source, and wheels of what it needs beside torch and transformers."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.install import give_uv_the_index_of_pip

from .packages import ROOT, WHEELS, needed

MAX_BYTES = 60_000_000
_SOURCE = ("actors", "common", "learner", "rollstream", "benchmarks", "tests", "scripts/bundle")
_LEFT_OUT = ("torch", "transformers", "numpy", "sympy", "tokenizers", "safetensors", "hf-xet")
"""torch, transformers, and the large packages that come with them."""
_HUB_CLIENT = "huggingface-hub<2"
"""In place of the pin, which the older of the supported transformers releases refuse."""
_NEWEST_GLIBC = 28
_MAIN = """\
import sys

sys.dont_write_bytecode = True

if __name__ == "__main__":
    from scripts.bundle.check import main

    main()
"""


def copy_source(folder: Path) -> None:
    for name in _SOURCE:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    for name in ("pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    # Without these, an installed package of the same name would be imported in their place.
    for name in ("benchmarks", "scripts", "tests"):
        (folder / name / "__init__.py").touch()
    (folder / "__main__.py").write_text(_MAIN)


def download_wheels(folder: Path, python: str, arch: str) -> None:
    pins = (ROOT / "requirements" / "cuda.txt").read_text().splitlines()
    inputs = {
        "wanted.in": [*map(str, needed()), _HUB_CLIENT],
        "pins.txt": [line for line in pins if not line.startswith("huggingface-hub==")],
        "left-out.txt": _LEFT_OUT,
    }
    platforms = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 16, -1)] + ["manylinux2014"]
    give_uv_the_index_of_pip(sys.executable)
    with tempfile.TemporaryDirectory() as scratch:

        def run(*arguments: str | Path) -> None:
            done = subprocess.run(
                [sys.executable, "-m", *arguments], cwd=scratch, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(f"{done.stderr}\nCannot get the wheels for Python {python} on {arch}.")

        for name, lines in inputs.items():
            Path(scratch, name).write_text("\n".join(lines))
        run(
            *("uv", "pip", "compile", "wanted.in", "--output-file=resolved.txt", "--system-certs"),
            *("--constraints=pins.txt", "--excludes=left-out.txt", f"--python-version={python}"),
            f"--python-platform={arch}-manylinux_2_{_NEWEST_GLIBC}",
        )
        run(
            *("pip", "download", "--no-deps", "--only-binary=:all:", "--requirement=resolved.txt"),
            *(f"--python-version={python}", f"--dest={folder.absolute()}"),
            *(f"--platform={platform}_{arch}" for platform in platforms),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True, help="the version on the machine to check, such as 3.12")
    parser.add_argument("--arch", required=True, choices=["x86_64", "aarch64"])
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    if folder.exists() and not (folder / WHEELS.name).is_dir():
        sys.exit(f"{folder} exists, and is not a bundle.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        new = Path(scratch, "bundle")
        copy_source(new)
        download_wheels(new / WHEELS.name, arguments.python, arguments.arch)
        size = sum(path.stat().st_size for path in new.rglob("*") if path.is_file())
        if size >= MAX_BYTES:
            sys.exit(f"The bundle has {size / 1e6:.0f} MB, and must stay under {MAX_BYTES / 1e6:.0f}.")
        shutil.rmtree(folder, ignore_errors=True)
        new.rename(folder)
    print(f"{folder} has {size / 1e6:.0f} MB. Copy it to the machine, and there run: python3 {folder.name}")


if __name__ == "__main__":
    main()
