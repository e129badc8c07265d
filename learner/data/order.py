"""A shuffle that needs no memory: the row at any place is computed from the place."""

from hashlib import blake2b

_ROUNDS = 8


def shuffled(place: int, rows: int, key: str) -> int:
    """The row at this place, in the permutation of `range(rows)` that the key picks.

    A Feistel network permutes the numbers below a power of four. Applying it again until the result
    is in range permutes the rows (Black and Rogaway's cycle walking).
    """
    half = max(3, ((rows - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = place >> half, place & mask
        for turn in range(_ROUNDS):
            noise = int.from_bytes(blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, left ^ (noise & mask)
        if (place := left << half | right) < rows:
            return place
