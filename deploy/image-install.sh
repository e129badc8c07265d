#!/bin/sh
# `uv pip install` into the image's Python. With --hold first, no installed package may change its version.
set -eu
python=$(command -v python3)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# vLLM is compiled against the image's torch, so that stays, with the CUDA libraries that it came with.
echo torch > "$scratch/excluded.txt"
if [ "$1" = --hold ]; then
    shift
    uv pip list --python "$python" --format freeze > "$scratch/held.txt"
    set -- --constraints "$scratch/held.txt" "$@"
fi
uv pip install --python "$python" --break-system-packages --no-cache --excludes "$scratch/excluded.txt" "$@"
