"""What images add to the learner's passes: numbered tokens, attention within an image, and a self-check."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from common.images.inputs import ImageInputs, ImageTable
from common.images.message import PlacedImage
from common.images.pictures import decode, probe_image
from common.images.vision import Vision
from common.models.layers import FULL, SLIDING

from .attention import Block, TreeAttention
from .interface import TokenSequence
from .packing import Tree


def numbered(
    sequences: Sequence[TokenSequence], vision: Vision | None
) -> tuple[Sequence[TokenSequence], ImageTable | None]:
    """The sequences with a negative id for each feature of an image, and the table of those images."""
    if not any(sequence.images for sequence in sequences):
        return sequences, None
    if vision is None:
        raise RuntimeError("a sequence has images, but the model was loaded for text")
    table = ImageTable(vision)

    def number(sequence: TokenSequence) -> TokenSequence:
        ids = table.number(np.concatenate([sequence.prompt, sequence.tokens]), sequence.images)
        return replace(sequence, prompt=ids[: len(sequence.prompt)], tokens=ids[len(sequence.prompt) :])

    return [number(sequence) if sequence.images else sequence for sequence in sequences], table


class ImageAttention(TreeAttention):
    """Gemma's: the tokens of an image see one another both ways.

    Flash attention cannot do that, so the causal result is computed first, and the images' rows replaced.
    """

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype, images: ImageInputs) -> None:
        super().__init__(tree, device, dtype)
        self._images = images
        self._rows = images.is_image.flatten().nonzero()[:, 0]
        self._image_blocks: dict[int | None, list[Block]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        causal = super().__call__(query, key, value, scale, window)
        if (SLIDING if window else FULL) not in self._images.vision.both_ways:
            return causal
        if window not in self._image_blocks:
            self._image_blocks[window] = [self._block(*run, window) for run in self._images.runs]
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        with torch.autocast(self._device.type, enabled=False):
            own = query.index_select(0, self._rows).to(self._dtype)
            within = self._attend(self._image_blocks[window], own, key, value, scale, window)
        return causal.index_copy(1, self._rows, within[None].to(causal.dtype))

    def _block(self, start: int, stop: int, window: int | None) -> Block:
        """An image is never split between two branches, so all its tokens see the same ones."""
        seen = self._tensor(np.flatnonzero(self._tree.ends[:stop] > start))
        behind = self._positions[start:stop, None] - self._positions[seen]
        hidden = behind >= window if window else torch.zeros_like(behind, dtype=torch.bool)
        return start, stop, seen, torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)


def own_results(vision: Vision) -> tuple[TokenSequence, Tensor]:
    """A sequence with an image, and its log-probs by the model's own processor and forward pass."""
    model, data = vision.model, probe_image()
    inputs = vision.processor.process(decode(data), after="What do you see in the picture?").to(model.device)
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    ids = inputs["input_ids"][0]
    places = (ids == vision.processor.placeholder).nonzero()[:, 0].tolist()
    image = PlacedImage(data=data, start=places[0], length=places[-1] + 1 - places[0])
    tokens = ids[image.stop :]
    logits = model(**inputs, use_cache=False).logits[0, image.stop - 1 : -1]
    if hasattr(model.base_model, "rope_deltas"):  # Qwen-VL remembers its last images' positions
        model.base_model.rope_deltas = None
    prompt, rest = np.split(ids.cpu().numpy().astype(np.int32), [image.stop])
    sequence = TokenSequence(prompt, rest, np.ones(len(rest), np.bool_), 1.0, images=(image,))
    return sequence, logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
