"""A bounded cache in which callers that ask for the same key share one computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_V = TypeVar("_V")


@dataclass
class _Entry(Generic[_V]):
    future: Future[_V] = field(default_factory=Future)
    num_bytes: int = 0


class SharedCache(Generic[_V]):
    """The least recently used value goes first. An exception is shared but not kept."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries, self._max_bytes = max_entries, max_bytes
        self._entries: OrderedDict[Hashable, _Entry[_V]] = OrderedDict()
        self._running: dict[Hashable, _Entry[_V]] = {}
        self._num_bytes = 0
        self._lock = threading.Lock()

    def peek(self, key: Hashable) -> _V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key].future.result()

    def get(self, key: Hashable, compute: Callable[[], tuple[_V, int]]) -> _V:
        """`compute` returns the value and its size in bytes."""
        with self._lock:
            if shared := self._entries.get(key):
                self._entries.move_to_end(key)
            elif not (shared := self._running.get(key)):
                entry = self._running[key] = _Entry()
        if shared:
            return shared.future.result()
        try:
            value, entry.num_bytes = compute()
        except BaseException as error:
            with self._lock:
                del self._running[key]
            entry.future.set_exception(error)
            raise
        entry.future.set_result(value)
        with self._lock:
            self._entries[key] = self._running.pop(key)
            self._num_bytes += entry.num_bytes
            while len(self._entries) > self._max_entries or (
                self._num_bytes > self._max_bytes and len(self._entries) > 1
            ):
                self._num_bytes -= self._entries.popitem(last=False)[1].num_bytes
        return value
