"""The queue: how many sequences may be in flight, and who gets the last places."""

from collections.abc import Iterator
from contextlib import contextmanager

from jackstay.core.metrics import Metrics
from jackstay.errors import RequestError, UnavailableError

# Else eight requests for 128 sequences each would shut everyone else out.
_SHARE_KEPT_FOR_SINGLES = 0.25


@contextmanager
def hold_places(num_sequences: int, capacity: int, metrics: Metrics) -> Iterator[None]:
    if num_sequences > capacity:
        raise RequestError(f"`num_return_sequences` and `beam_width` must be at most {capacity}.")
    is_one_of_many = num_sequences > 1 and metrics.queue_depth > 0
    room = capacity * (1 - _SHARE_KEPT_FOR_SINGLES) if is_one_of_many else capacity
    if metrics.queue_depth + num_sequences > room:
        raise UnavailableError(f"The queue is full ({capacity} sequences). Try again shortly.")
    metrics.queue_depth += num_sequences
    try:
        yield
    finally:
        metrics.queue_depth -= num_sequences
