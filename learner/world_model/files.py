"""Where the world model comes from and goes to: the hub, a checkpoint, and a saved model's folder."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from common.errors import InputError, first_line
from common.weights.format import model_file
from common.world_model import NETWORK
from common.world_model.encoder import Encoder
from common.world_model.network import Network, Shape
from learner.storage.hub_commits import add_commit, pinned

_STATE = "world_model.safetensors"

Tensors = dict[str, Tensor]


def load_encoder(name: str, commits: dict[str, str]) -> Encoder:
    """From the commit that the run began with. A new run's is added to `commits`."""
    encoder = Encoder.load(name, pinned(name, None, commits))
    add_commit(commits, name)
    return encoder


def save_models(folder: Path, models: Mapping[str, Iterable[tuple[str, Tensor]]], encoder: str) -> None:
    """Beside the language model, as a generator keeps them."""
    for name, tensors in models.items():
        _write(model_file(folder, name), dict(tensors), encoder)


def read_saved_network(folder: Path, like: Network, encoder: str) -> Tensors:
    """Empty unless `save_models` wrote to this folder."""
    return _read(model_file(folder, NETWORK), "shape", like, encoder)


def save_state(folder: Path, parts: Mapping[str, Tensors], encoder: str) -> None:
    tensors = {f"{part}/{name}": tensor for part, own in parts.items() for name, tensor in own.items()}
    _write(folder / _STATE, tensors, encoder)


def read_state(folder: Path, like: Network, encoder: str) -> dict[str, Tensors]:
    """Empty for the checkpoint of a run without a world model."""
    parts: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in _read(folder / _STATE, "network/shape", like, encoder).items():
        part, _, name = key.partition("/")
        parts[part][name] = tensor
    return parts


def _write(file: Path, tensors: Tensors, encoder: str) -> None:
    """`encoder` is its digest. A full disk raises `OSError`, which safetensors' own writer would not."""
    file.parent.mkdir(exist_ok=True)
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}  # some may be tied
    file.write_bytes(save(copies, {"encoder": encoder}))


def _read(file: Path, shape: str, like: Network, encoder: str) -> Tensors:
    if not file.is_file():
        return {}
    try:
        with safe_open(file, "pt") as opened:
            names, trained_with = opened.keys(), (opened.metadata() or {}).get("encoder")
            tensors = {name: opened.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise InputError(f"{file} is damaged: {first_line(error)}") from None
    if trained_with != encoder:
        raise InputError(f"{file} was trained with another text encoder: set world_model.encoder to that one")
    if not tensors[shape].equal(like.shape):
        _, width, layers, heads = Shape(*tensors[shape].tolist())
        raise InputError(f"{file} needs these settings of world_model: {width=}, {layers=}, {heads=}")
    return tensors
