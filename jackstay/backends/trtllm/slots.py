"""Shares the places in TensorRT-LLM's batch among requests.

TensorRT-LLM serves sequences in their order of arrival and never pauses one. So they wait here
instead, and no request is handed the last free places.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairSlots:
    """A request gets another slot only while it holds fewer than are free.

    Alone, it thus takes up to half of them. A second one takes up to half of the rest, and so on.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_free = num_slots
        self._num_held: Counter[int] = Counter()
        self._waiting: dict[asyncio.Future[None], int] = {}

    @asynccontextmanager
    async def hold(self, request_id: int) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = request_id
        self._grant()
        try:
            await turn
            yield
        finally:
            self._waiting.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self._release(request_id)

    def _release(self, request_id: int) -> None:
        self._num_free += 1
        self._num_held[request_id] -= 1
        if not self._num_held[request_id]:
            del self._num_held[request_id]
        self._grant()

    def _grant(self) -> None:
        """First to the request that holds the fewest, then to the one that has waited longest."""
        while self._num_free and self._waiting:
            turn, request_id = min(self._waiting.items(), key=lambda item: self._num_held[item[1]])
            if self._num_held[request_id] >= self._num_free:
                return
            del self._waiting[turn]
            if not turn.cancelled():
                self._num_free -= 1
                self._num_held[request_id] += 1
                turn.set_result(None)
