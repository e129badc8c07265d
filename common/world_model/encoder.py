"""The frozen text encoder. Its config and tokenizer travel among its tensors, so a generator needs no hub."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

from ..errors import InputError, first_line

Embeddings = Mapping[str, NDArray[np.float32]]
"""Each text's vector."""

_FILE = "file/"
_PIECE_TOKENS = 256
"""A longer text is encoded in pieces, so none of it is lost."""
_PASS_TOKENS = 2048


class Encoder:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model.eval().requires_grad_(False), tokenizer
        positions = getattr(model.config, "max_position_embeddings", _PIECE_TOKENS)
        self._piece_tokens = min(_PIECE_TOKENS, tokenizer.model_max_length, positions)
        self.size = len(self.embed(["a room"])["a room"])

    @classmethod
    def load(cls, name: str, revision: str | None = None) -> Self:
        """From a folder or the hub. Raises `InputError`."""
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise InputError(f"world_model.encoder: there is no folder {name}")
        where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # for weights that the file lacks, such as an unused pooler's
                model = AutoModel.from_pretrained(name, dtype=torch.float32, **where)
            return cls(model, AutoTokenizer.from_pretrained(name, **where))
        except Exception as error:  # a model that is no text encoder may fail in any way
            raise InputError(
                f"world_model.encoder: cannot encode text with '{name}': {first_line(error)}"
            ) from None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The inverse of `tensors`. It copies them."""
        with tempfile.TemporaryDirectory() as folder:
            for name in filter(_is_file, tensors):
                Path(folder, Path(name).name).write_bytes(tensors[name].numpy().tobytes())
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.load_state_dict({name: each for name, each in tensors.items() if not _is_file(name)})
        return cls(model, tokenizer)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The weights, and the bytes of each file."""
        yield from self._model.state_dict().items()
        with tempfile.TemporaryDirectory() as folder:
            self._model.config.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder, save_jinja_files=False)
            for file in sorted(Path(folder).iterdir()):
                yield _FILE + file.name, torch.from_numpy(np.fromfile(file, np.uint8))

    def digest(self) -> str:
        """Of the weights. A network is of use only with the encoder that it was trained on."""
        hasher = xxhash.xxh3_128()
        for _, tensor in sorted(self._model.state_dict().items()):
            hasher.update(tensor.contiguous().numpy().data)
        return hasher.hexdigest()

    @torch.no_grad()
    def embed(self, texts: Iterable[str]) -> Embeddings:
        """The mean of each text's last hidden states, scaled to length 1."""
        if not (texts := list(dict.fromkeys(texts))):
            return {}
        encoded = self._tokenizer(
            [text.encode(errors="replace").decode() for text in texts],  # it refuses a lone surrogate
            truncation=True,
            max_length=self._piece_tokens,
            return_overflowing_tokens=True,
        )
        pieces = [torch.tensor(ids or [0]) for ids in encoded["input_ids"]]
        sums: dict[int, Tensor] = {}
        for places in _passes([len(piece) for piece in pieces]):
            ids = pad_sequence([pieces[place] for place in places], batch_first=True)
            mask = pad_sequence([torch.ones_like(pieces[place]) for place in places], batch_first=True)
            hidden = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
            for place, total in zip(places, (hidden * mask[..., None]).sum(1), strict=True):
                owner = encoded["overflow_to_sample_mapping"][place]
                sums[owner] = sums.get(owner, 0) + total
        return {text: normalize(sums[number], dim=0).numpy() for number, text in enumerate(texts)}


def _is_file(name: str) -> bool:
    return name.startswith(_FILE)


def _passes(lengths: list[int]) -> Iterator[list[int]]:
    """The pieces' indexes, in batches of similar length, so that little of a pass is padding."""
    batch: list[int] = []
    for place in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (lengths[place] * len(batch) >= _PASS_TOKENS or lengths[place] > 2 * lengths[batch[0]]):
            yield batch
            batch = []
        batch.append(place)
    yield batch
