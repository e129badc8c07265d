#!/bin/sh
# Write requirements/cpu.txt and cuda.txt. Pins stay as they are unless the ranges in pyproject.toml rule
# them out. Arguments go to uv, as in `--upgrade-package redis`.
set -eu
cd "$(dirname "$0")/.."

pin() {
    .venv/bin/python -m uv pip compile pyproject.toml --quiet --system-certs --universal --python-version 3.11 \
        --extra datasets --extra dev --extra embedded --extra reasoning-gym --extra s3 \
        --extra openenv --extra tensorboard --extra wandb \
        --no-annotate --custom-compile-command "make pins" "$@" > /dev/null
}

pin requirements/vllm-cpu.in --overrides requirements/vllm-cpu.overrides -o requirements/cpu.txt "$@"
pin requirements/vllm-cuda.in -o requirements/cuda.txt "$@"
