"""A safetensors file that is patched in place, and the tensors that LoRA keeps beside it."""

import json
import mmap
import os
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from common.config.model import LoraConfig
from common.errors import RunError
from common.weights.format import DTYPES, LORA_A, LORA_B, Bits, Digests, TensorSpec


def _header(specs: Sequence[TensorSpec]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for spec in specs:
        offsets = [at, at := at + spec.nbytes]
        entries[spec.name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _map(file: IO[bytes], specs: Sequence[TensorSpec]) -> dict[str, Bits]:
    specs = sorted(specs, key=lambda spec: -spec.width)  # widest first keeps each tensor aligned
    header = _header(specs)
    at, size = len(header), len(header) + sum(spec.nbytes for spec in specs)
    file.truncate(size)
    if hasattr(os, "posix_fallocate"):
        # Without this, a full disk would kill the process at some later write to the mapping.
        os.posix_fallocate(file.fileno(), 0, size)
    memory = mmap.mmap(file.fileno(), size)
    memory[:at] = header
    data = np.frombuffer(memory, np.uint8)
    return {spec.name: data[at : (at := at + spec.nbytes)].view(f"<i{spec.width}") for spec in specs}


class WeightsFile:
    def __init__(self, path: Path, specs: Sequence[TensorSpec], lora: LoraConfig | None) -> None:
        """Make the file anew, full of zeros."""
        self._specs = {spec.name: spec for spec in specs}
        self._adapted = [name.removesuffix(LORA_A) for name in self._specs if name.endswith(LORA_A)]
        if self._adapted and lora is None:
            raise RunError("The learner published an adapter, but the run's settings have no model.lora.")
        self._scale = lora.alpha / lora.rank if lora else 0.0
        aside = {name + suffix for name in self._adapted for suffix in ("", LORA_A, LORA_B)}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # whoever has the old file mapped keeps it whole
            # The second file has no name, so no engine can take the bare base for weights.
            with path.open("w+b") as file, tempfile.TemporaryFile(dir=path.parent) as second:
                self._merged = _map(file, [s for s in specs if not s.name.endswith((LORA_A, LORA_B))])
                self._published = self._merged | _map(second, [s for s in specs if s.name in aside])
        except OSError as error:
            size = sum(spec.nbytes for spec in specs)
            raise RunError(f"Cannot keep {size:,} bytes of weights in {path.parent}: {error}") from None
        self.arrays = [self._published[spec.name] for spec in specs]
        """The tensors as the learner published them, in its order."""
        self._digests = Digests(specs)

    def settle(self, changed: Collection[int], digest: str) -> bool:
        """After these tensors were written: if the digest is right, finish the file and return True."""
        if self._digests.refresh(self.arrays, changed) != digest:
            return False
        order = list(self._specs)
        names = {order[index] for index in changed}
        for name in self._adapted:
            if names & {name, name + LORA_A, name + LORA_B}:
                self._merge(name)
        return True

    def _merge(self, name: str) -> None:
        import torch  # only LoRA needs it

        def view(arrays: dict[str, Bits], name: str) -> torch.Tensor:
            spec = self._specs[name]
            return torch.from_numpy(arrays[name]).view(getattr(torch, spec.dtype)).view(spec.shape)

        base, a, b = (view(self._published, name + suffix) for suffix in ("", LORA_A, LORA_B))
        view(self._merged, name).copy_((b.float() @ a.float()).mul_(self._scale).add_(base))
