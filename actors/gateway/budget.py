"""The tokens that an episode has left, shared among requests that run side by side."""

import asyncio

_SMALLEST_SHARE = 256


class Budget:
    """A request reserves tokens before it samples them, so that none is ever sampled past the limit."""

    def __init__(self, tokens: int) -> None:
        self.left = tokens
        """Not yet spent, though perhaps reserved."""
        self._reserved = 0
        self._settled = asyncio.Event()

    async def spend(self, tokens: int) -> bool:
        """Spend them, unless that leaves nothing for a reply."""
        if enough := await self._free(tokens + 1) > tokens:
            self.left -= tokens
        return enough

    async def reserve(self, wanted: int, *, whole: bool) -> int:
        """Up to half of the free tokens, so that other requests can start too. 0 if all are spent.

        A reply that uses up its share reserves again. With `whole`, it waits for all that it may get.
        """
        free = await self._free(wanted if whole else min(wanted, _SMALLEST_SHARE))
        share = min(wanted, free, free if whole else max(free // 2, _SMALLEST_SHARE))
        self._reserved += share
        return share

    def settle(self, reserved: int, used: int) -> None:
        self._reserved -= reserved
        self.left -= used
        self._settled.set()

    async def _free(self, wanted: int) -> int:
        """Wait until that many are free, or until no more can come back."""
        while self._reserved and self.left - self._reserved < wanted:
            self._settled.clear()
            await self._settled.wait()
        return self.left - self._reserved
