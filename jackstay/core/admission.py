"""The queue: how many sequences may be in flight, and whose share of the server they use."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from jackstay.core.logprobs import LogprobBudget
from jackstay.core.metrics import Metrics
from jackstay.errors import RequestError, UnavailableError
from jackstay.guides.scheduler import Share
from jackstay.types import Request

# Else eight requests for 128 sequences each would shut everyone else out.
_PART_KEPT_FOR_SINGLES = 0.25


@dataclass
class Ticket:
    """What a request that was let in is scheduled by. The rows of a batch have one together."""

    tenant: str
    request_id: int
    """For the runtime."""
    share: Share = field(default_factory=Share)
    """For the work on guides."""
    logprob_budget: LogprobBudget = field(default_factory=LogprobBudget)
    tokenizing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Keeps a batch from taking all the threads that tokenize."""
    num_places: int = 0


class Queue:
    def __init__(self, capacity: int, metrics: Metrics) -> None:
        self._capacity = capacity
        self._metrics = metrics
        self._request_ids = itertools.count(1)
        self._batches: WeakValueDictionary[tuple[str, str], Ticket] = WeakValueDictionary()

    @contextmanager
    def admit(self, request: Request, tenant: str) -> Iterator[Ticket]:
        num_places = max(request.beam_width or 1, request.num_return_sequences or 1)
        ticket = Ticket(tenant, next(self._request_ids))
        if request.batch_id:
            ticket = self._batches.setdefault((tenant, request.batch_id), ticket)
        self._check_room(num_places, ticket, is_single=num_places == 1 and not request.batch_id)
        ticket.num_places += num_places
        self._metrics.queue_depth += num_places
        try:
            yield ticket
        finally:
            ticket.num_places -= num_places
            self._metrics.queue_depth -= num_places

    def _check_room(self, num_places: int, ticket: Ticket, is_single: bool) -> None:
        capacity, depth = self._capacity, self._metrics.queue_depth
        if num_places > capacity:
            raise RequestError(
                f"`num_return_sequences` and `beam_width` must be at most {capacity} here."
            )
        room = capacity if is_single or not depth else capacity * (1 - _PART_KEPT_FOR_SINGLES)
        if ticket.num_places + num_places > room:  # Waiting would not help.
            raise RequestError(f"A batch may have at most {int(room)} sequences here. Split it.")
        if depth + num_places > room:
            raise UnavailableError(f"The queue is full ({capacity} sequences). Try again shortly.")
