"""A request's pieces on their way out: one response for a whole reply, few for a stream."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from jackstay.core.metrics import Metrics
from jackstay.types import Output

Send = Callable[[list[Output], bool], None]
"""Takes the pieces of one response, and whether it is the last."""

# A response costs Triton as much as dozens of tokens cost us. After the first, tokens that come
# faster than this share one: a screen's frame for each stream, up to a pause that readers notice.
_INTERVAL_PER_STREAM_S = 0.016
_READABLE_INTERVAL_S = 0.08
# With hundreds of streams the interval grows, so that sending never takes the whole loop.
_MAX_RESPONSES_PER_S = 2500
# Triton 2.51 notices that an HTTP client has left only when it writes, so no stream stays silent.
_MAX_SILENCE_S = 5


class Outbox:
    def __init__(
        self, send: Send, pieces: list[Output], is_streamed: bool, metrics: Metrics
    ) -> None:
        self._send = send
        self._metrics = metrics
        self._unfinished = pieces
        self._is_streamed = is_streamed
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._next_send_time = 0.0
        self._pulse = self._loop.call_later(_MAX_SILENCE_S, self._beat) if is_streamed else None

    def wake(self) -> None:
        """Call after writing to a piece."""
        if self._is_streamed and self._timer is None:
            self._timer = self._loop.call_at(self._next_send_time, self._flush)

    def finish(self) -> None:
        """Send the rest, once every piece has its finish reason."""
        self.close()
        if self._is_streamed:
            self._flush()
        else:
            self._send(self._unfinished, True)

    def close(self) -> None:
        for timer in filter(None, (self._timer, self._pulse)):
            timer.cancel()

    def _beat(self) -> None:
        self._pulse = self._loop.call_later(_MAX_SILENCE_S, self._beat)
        if self._timer is None and self._loop.time() > self._next_send_time + _MAX_SILENCE_S / 2:
            self._send([replace(self._unfinished[0], text_output="")], False)

    def _flush(self) -> None:
        self._timer = None
        ready = [
            piece
            for piece in self._unfinished
            if piece.text_output or piece.reasoning_output or piece.finish_reason
        ]
        self._unfinished = [piece for piece in self._unfinished if not piece.finish_reason]
        for piece in ready:
            # One piece a response: existing clients read only the first element.
            self._send([replace(piece)], piece is ready[-1] and not self._unfinished)
            piece.text_output = piece.reasoning_output = ""
        num_streams = self._metrics.queue_depth
        interval_s = min(num_streams * _INTERVAL_PER_STREAM_S, _READABLE_INTERVAL_S)
        interval_s = max(interval_s, num_streams / _MAX_RESPONSES_PER_S)
        self._next_send_time = self._loop.time() + interval_s
