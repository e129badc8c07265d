"""Images in a forward pass, for the learner and the transformers engine alike.

Both compute a shared prefix once, and find it by comparing token ids. But all images have the same
placeholder ids. So `ImageTable.number` first gives each feature of each distinct image a negative id of its
own. From there on, equal ids mean equal inputs, and the code that shares prefixes need not know of images.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .message import PlacedImage
from .vision import Vision


@dataclass(frozen=True)
class ImageInputs:
    """The inputs of one pass, whose tokens have the shape [rows, width]."""

    vision: Vision
    input_ids: Tensor
    """With the model's placeholder token again."""
    is_image: Tensor
    features: Tensor
    """One entry for each true value of `is_image`."""
    positions: Tensor | None
    """[axes, rows, width], for a model with multimodal rotary positions."""
    shifts: list[int]
    """For each sequence, a later token's position less its index. Qwen-VL's images use few positions."""
    runs: list[tuple[int, int]]
    """Where each unbroken run of one image's placeholders starts and stops, in the flattened tokens."""

    def call(self, module: Any, *, own_masks: bool = False, **options: Any) -> Any:
        """Call the model or its base. With `own_masks`, it is left to open attention within an image."""
        if self.positions is not None:
            options["position_ids"] = self.positions
        if own_masks and self.vision.both_ways:
            names = inspect.signature(self.vision.model.base_model.forward).parameters
            name = "mm_token_type_ids" if "mm_token_type_ids" in names else "token_type_ids"
            options[name] = self.is_image.long()
        # Given the images, the model would take every placeholder token for a part of one.
        with self.vision.model.get_decoder().register_forward_pre_hook(self._insert, with_kwargs=True):
            return module(input_ids=self.input_ids, **options)

    def _insert(self, decoder: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings = options["inputs_embeds"]
        first, *deeper = self.features.to(embeddings.dtype).unbind(1)
        options["inputs_embeds"] = embeddings.masked_scatter(self.is_image[..., None], first)
        if deeper:
            options |= {"visual_pos_masks": self.is_image, "deepstack_visual_embeds": deeper}
        return arguments, options


class ImageTable:
    """The distinct images of some sequences."""

    def __init__(self, vision: Vision) -> None:
        self._vision, self._placeholder = vision, vision.processor.placeholder
        self._firsts: dict[bytes, int] = {}
        """For each image's file, the number of its first feature. Its id is minus that."""
        self._counts: list[int] = []
        self._next = 1

    def number(self, token_ids: ArrayLike, images: Sequence[PlacedImage]) -> NDArray[np.int32]:
        """The ids, with a negative one for each placeholder of these images."""
        ids = np.array(token_ids, np.int32)
        for image in images:
            places = image.start + np.flatnonzero(ids[image.start : image.stop] == self._placeholder)
            if image.data not in self._firsts:
                self._firsts[image.data] = self._next
                self._counts.append(len(places))
                self._next += image.length + 1  # with a gap, so that no run goes on into the next image
            ids[places] = -(self._firsts[image.data] + np.arange(len(places)))
        return ids

    def inputs(self, numbered: Tensor, paths: Sequence[ArrayLike] | None = None) -> ImageInputs | None:
        """Runs the vision tower. None if these tokens hold no image.

        Each of `paths` says where one sequence's tokens lie in the single row. By default, each row is one.
        """
        ids = numbered.flatten().cpu().numpy()
        if not len(places := np.flatnonzero(ids < 0)):
            return None
        files, firsts = list(self._firsts), np.array(list(self._firsts.values()))
        numbers = -ids[places]
        used, owners = np.unique(np.searchsorted(firsts, numbers, side="right") - 1, return_inverse=True)
        encoded = self._vision.encode([files[index] for index in used], numbered.device)
        if [len(each.features) for each in encoded] != [self._counts[index] for index in used]:
            raise ValueError("an image has more or fewer placeholder tokens than features")
        offsets = np.cumsum([0, *(len(each.features) for each in encoded)])
        rows = torch.as_tensor(offsets[owners] + numbers - firsts[used][owners], device=numbered.device)
        features = torch.cat([each.features for each in encoded]).index_select(0, rows)

        is_image = numbered < 0
        input_ids = numbered.masked_fill(is_image, self._placeholder)
        sequences = list(map(np.asarray, paths or np.arange(len(ids)).reshape(numbered.shape)))
        positions, shifts = None, [0] * len(sequences)
        if self._vision.has_axes:
            grids = {-int(firsts[index]): each.grid for index, each in zip(used, encoded, strict=True)}
            flat, shifts = self._positions(ids, sequences, grids)
            positions = flat.view(-1, *numbered.shape).to(numbered.device)
        breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(numbers) != 1)) + 1
        runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(places, breaks)]
        return ImageInputs(self._vision, input_ids, is_image, features, positions, shifts, runs)

    def _positions(
        self, ids: NDArray[Any], paths: list[NDArray[Any]], grids: dict[int, Any]
    ) -> tuple[Tensor, list[int]]:
        """`grids` has each image's grid under the id of its first feature."""
        positions, shifts = torch.zeros(3, len(ids), dtype=torch.long), []
        known: dict[bytes, Tensor] = {}  # a group's sequences are equal up to their last image
        for path in paths:
            own = torch.arange(len(path)).repeat(3, 1)
            head = ids[path[: np.flatnonzero(ids[path] < 0).max(initial=-1) + 1]]
            if len(head) and head.tobytes() not in known:
                tokens = torch.from_numpy(head)
                in_order = [grids[token] for token in head.tolist() if token in grids]
                known[head.tobytes()] = self._vision.positions(
                    tokens.masked_fill(tokens < 0, self._placeholder), tokens < 0, in_order
                )
            shifts.append(int(known[head.tobytes()].max()) + 1 - len(head) if len(head) else 0)
            if len(head):
                own = torch.cat([known[head.tobytes()], own[:, len(head) :] + shifts[-1]], dim=1)
            positions[:, path] = own
        return positions, shifts
