"""The weight channel's messages, and how tensors are named, laid out and digested."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt, field_validator, model_validator

from ..messages import Message

Bits = NDArray[Any]
"""A tensor's elements as flat signed integers of the same width, so NaN and -0.0 compare exactly."""

DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
"""By torch's name: the name in a safetensors file, and the width in bytes."""

WEIGHTS_FILE = "model.safetensors"
ADAPTER_FOLDER, ADAPTER_CONFIG, ADAPTER_FILE = "adapter", "adapter_config.json", "adapter_model.safetensors"
"""Where a generator keeps a LoRA adapter, in peft's format."""
ADAPTER_PREFIX = "base_model.model."
"""An adapter's tensors are published under peft's names, which all begin with this."""


class TensorSpec(Message):
    name: str
    dtype: str
    shape: tuple[NonNegativeInt, ...]

    @field_validator("dtype")
    @classmethod
    def _check(cls, dtype: str) -> str:
        if dtype not in DTYPES:
            raise ValueError(f"weights of type {dtype:.40} cannot be published")
        return dtype

    @property
    def width(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.width


class Probe(Message):
    """A text, and the learner's log-prob of each of its tokens after the first."""

    token_ids: list[NonNegativeInt]
    log_probs: list[FiniteFloat]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < len(self.log_probs) == len(self.token_ids) - 1:
            raise ValueError("there is not one log-prob for each token after the first")
        return self


class Announcement(Message):
    incarnation: str
    serial: int = Field(ge=0)
    """Publications of this incarnation before this one. Versions repeat after a restart; these do not."""
    version: int = Field(ge=0)
    digest: str
    probe: Probe | None = None
    """Of these weights, while a generator has yet to be compared with the learner."""

    @property
    def id(self) -> str:
        return f"{self.incarnation}-{self.serial}"


class Snapshot(Message):
    """The pinned weights: the bytes of these tensors, end to end, cut into chunks."""

    of: Announcement
    tensors: list[TensorSpec]
    chunk_bytes: int = Field(ge=1)

    @property
    def chunks(self) -> int:
        return -(-sum(spec.nbytes for spec in self.tensors) // self.chunk_bytes)

    def slices(self, chunk: int, arrays: Sequence[Bits]) -> Iterator[NDArray[np.uint8]]:
        """Views of the bytes that make up one chunk."""
        start, stop = chunk * self.chunk_bytes, (chunk + 1) * self.chunk_bytes
        for array in arrays:
            if start < array.nbytes and stop > 0:
                yield array.view(np.uint8)[max(start, 0) : stop]
            start, stop = start - array.nbytes, stop - array.nbytes


class SnapshotRequest(Message):
    """A reader's place in a snapshot. Sending it again shows that the reader is alive."""

    reader: str
    snapshot: str = ""
    chunk: int = Field(0, ge=0)
    dead_end: str = ""
    """A snapshot from which the differences did not lead to the latest version."""
    done: bool = False


def chunk_name(incarnation: str, serial: int, index: int) -> str:
    return f"{incarnation}-{serial}-{index}"


class Digests:
    """A hash of each tensor's name, type, shape and bytes, and one over them all."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._labels = [repr((spec.name, spec.dtype, spec.shape)).encode() for spec in specs]
        self._hashes = [b""] * len(specs)

    def refresh(self, arrays: Sequence[Bits], changed: Iterable[int]) -> str:
        """Hash the changed tensors again, and return the digest of the whole."""
        for index in changed:
            hasher = xxhash.xxh3_128(self._labels[index])
            hasher.update(arrays[index].data)
            self._hashes[index] = hasher.digest()
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._hashes)))
