"""Prompts from a Python program, for a live run."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rollstream.own_common import import_common

if TYPE_CHECKING:
    from common import errors as _errors
    from common import keys as _keys
    from common import submit as _submit
    from common.images import sources as _sources
else:
    _errors, _keys, _submit, _sources = map(import_common, ("errors", "keys", "submit", "images.sources"))


def submit(
    prompts: Iterable[Mapping[str, Any] | str],
    *,
    redis_url: str | None = None,
    run: str | None = None,
    wait_s: float = 30,
) -> int:
    """Add rows, or bare prompts, to a live run. Returns their number once the learner's journal has them.

    Raises `QueueFull` if there is no room within `wait_s`, and `InputError` for a row that cannot be used.
    The error's `accepted` is the number of leading prompts that were taken all the same.
    """
    if isinstance(prompts, str | Mapping):
        raise _errors.InputError("submit takes a list of prompts; put a single one in a list.")
    rows = (
        (f"prompt {number}", {"prompt": row} if isinstance(row, str) else _sources.portable(dict(row)))
        for number, row in enumerate(prompts, 1)
    )
    url = redis_url or os.environ.get("REDIS_URL") or _keys.DEFAULT_REDIS_URL
    return _submit.submit_rows(
        rows, url, run or os.environ.get("ROLLSTREAM_RUN") or _keys.DEFAULT_RUN, wait_s
    )
