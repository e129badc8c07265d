"""Log-probs of given tokens, without holding a whole sequence's logits.

Those of 32,000 tokens over a vocabulary of 150,000 take 19 GB in float32. Models differ in what they do after
their last layer, such as scaling or capping. So the model is called for each part, and its body runs once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

LOGIT_ROWS = 512


def log_probs(model: Any, logits_at: Callable[[Tensor], Tensor], places: Tensor, token_ids: Tensor) -> Tensor:
    """Of each token after its place. `logits_at` calls the model on one row, and keeps the given places."""
    found = torch.empty(len(places), device=places.device)
    distinct, rows = places.unique(return_inverse=True)
    with _computed_once(model):
        for number, part in enumerate(distinct.split(LOGIT_ROWS)):
            own = rows // LOGIT_ROWS == number
            found[own] = logits_at(part).float().log_softmax(-1)[rows[own] % LOGIT_ROWS, token_ids[own]]
    return found


@contextmanager
def _computed_once(model: Any) -> Iterator[None]:
    body, outputs = model.base_model, list[Any]()
    forward = body.forward

    def remembered(*arguments: Any, **options: Any) -> Any:
        if not outputs:
            outputs.append(forward(*arguments, **options))
        return outputs[0]

    if body is not model:  # a model that names no body is its own
        body.forward = remembered
    try:
        yield
    finally:
        body.forward = forward
