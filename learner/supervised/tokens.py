"""From a passage of text to a segment: token ids, a mask of the trained ones, and its images' places."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from common.config.images import ImagesConfig
from common.images.marks import MARK
from common.images.message import PlacedImage, shifted
from common.images.sources import read_images
from common.messages import Prompt
from common.segments import Segment
from learner.data.prompts import Unusable
from learner.policy.model_info import ModelInfo

from .turns import Passage

_EDGE = "\ufdd1"
"""Marks the ends of a span while images are written out. Like `MARK`, it is in no text that people wrote."""

Masked = tuple[list[int], list[bool]]


def segment_of(passage: Passage, prompt: Prompt, info: ModelInfo, limits: ImagesConfig) -> Segment:
    """The passage shows the first of the prompt's images, or all of them."""
    if not (info.images.processor and MARK in passage.text):
        return masked_segment(*_masked(passage, info.tokenizer), prompt, info.tokenizer)
    edges, masks = [0, *(edge for span in passage.spans for edge in span), None], []

    def tokenise(written_out: str) -> list[int]:
        pieces = written_out.split(_EDGE)
        places = list(accumulate(map(len, pieces)))
        spans = list(zip(places[:-1:2], places[1::2], strict=True))
        ids, mask = _masked(Passage("".join(pieces), spans), info.tokenizer)
        masks.append(mask)
        return ids

    text = _EDGE.join(passage.text[start:end] for start, end in pairwise(edges))
    files = [image.data for image in prompt.images[: text.count(MARK)]]
    ids, images = info.images.processor.encode(text, read_images(files, limits, None), tokenise)
    if any(any(masks[0][image.start : image.stop]) for image in images):
        raise Unusable("bad_messages", "an assistant turn has an image, which the model cannot write")
    return masked_segment(ids, masks[0], prompt, info.tokenizer, images)


def _masked(passage: Passage, tokenizer: Any) -> Masked:
    text, encode = passage.text, partial(tokenizer, add_special_tokens=False, verbose=False)
    found = encode(text, return_offsets_mapping=True)
    ids, (starts, ends) = list(found["input_ids"]), np.array(found["offset_mapping"]).T
    inside = np.zeros(len(ids), np.bool_)
    for start, end in passage.spans:
        inside |= ((starts >= start) | (ends > start)) & (starts < end)
    mask: list[bool] = inside.tolist()
    # A token across the end of a prompt is cut there, because the model will be prompted without it.
    for start, _ in reversed(passage.spans):
        for at in np.flatnonzero((starts < start) & (ends > start))[:1]:
            left, right = encode([text[starts[at] : start], text[start : ends[at]]])["input_ids"]
            if tokenizer.decode(left + right) == tokenizer.decode(ids[at : at + 1]):
                ids[at : at + 1] = left + right
                mask[at : at + 1] = [False] * len(left) + [True] * len(right)
    return ids, mask


def masked_segment(
    ids: list[int], mask: list[bool], prompt: Prompt, tokenizer: Any, images: tuple[PlacedImage, ...] = ()
) -> Segment:
    """The tokens from the first trained one to the last, with those before them as the context."""
    if prompt.token_ids[0] == (bos := tokenizer.bos_token_id):  # exactly one, as in the row's prompt
        count = next((place for place, token in enumerate(ids) if token != bos), 0)
        ids, mask, images = [bos, *ids[count:]], [False, *mask[count:]], shifted(images, 1 - count)
    if not len(wanted := np.flatnonzero(mask[1:]) + 1):
        raise Unusable("no_reference", "the chat template marks no token as the assistant's")
    start, end = int(wanted[0]), int(wanted[-1]) + 1
    return Segment(
        prompt=np.array(ids[:start]),
        prompt_images=tuple(image for image in images if image.stop <= start),
        token_ids=np.array(ids[start:end]),
        images=shifted((image for image in images if start <= image.start < end), -start),
        arrays={"loss_mask": np.array(mask[start:end]), "sampler_logps": np.zeros(end - start, np.float32)},
    )
