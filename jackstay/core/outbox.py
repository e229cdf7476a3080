"""A request's outputs on their way out: one response for a whole reply, few for a stream."""

import asyncio
from collections.abc import Callable
from typing import Self

from jackstay.core.metrics import Metrics
from jackstay.types import Output

Send = Callable[[list[Output], bool], None]
"""Takes the outputs of one response, and whether it is the last."""

# A response costs Triton as much as dozens of tokens cost us, so tokens that come close together
# share one. The pause between responses grows with the number of streams, up to one that a reader
# would begin to notice.
_INTERVAL_PER_STREAM_S = 0.016
_READABLE_INTERVAL_S = 0.08
# With hundreds of streams the interval grows, so that sending never takes the whole loop.
_MAX_RESPONSES_PER_S = 2500
# Triton 2.51 notices that an HTTP client has left only when it writes, so no stream stays silent.
_MAX_SILENCE_S = 5


class Outbox:
    def __init__(
        self, send: Send, outputs: list[Output], is_streamed: bool, metrics: Metrics
    ) -> None:
        self._send = send
        self._metrics = metrics
        self._unfinished = outputs
        self._is_streamed = is_streamed
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._next_send_time = 0.0
        self._heartbeat = (
            self._loop.call_later(_MAX_SILENCE_S, self._send_heartbeat) if is_streamed else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_timers()

    def notify(self) -> None:
        """Call after writing to an output."""
        if self._is_streamed and self._timer is None:
            self._timer = self._loop.call_at(self._next_send_time, self._flush)

    def finish(self) -> None:
        """Send the rest, once every output has its finish reason."""
        self._stop_timers()
        if self._is_streamed:
            self._flush()
        else:
            self._send(self._unfinished, True)

    def _stop_timers(self) -> None:
        for timer in filter(None, (self._timer, self._heartbeat)):
            timer.cancel()

    def _send_heartbeat(self) -> None:
        self._heartbeat = self._loop.call_later(_MAX_SILENCE_S, self._send_heartbeat)
        if self._timer is None and self._loop.time() > self._next_send_time + _MAX_SILENCE_S / 2:
            self._send([Output(sequence_index=self._unfinished[0].sequence_index)], False)

    def _flush(self) -> None:
        self._timer = None
        ready = [output for output in self._unfinished if output.has_news]
        self._unfinished = [output for output in self._unfinished if not output.finish_reason]
        for output in ready:
            # One sequence a response: existing clients read only the first element.
            self._send([output.take_news()], output is ready[-1] and not self._unfinished)
        num_streams = self._metrics.queue_depth
        interval_s = min(num_streams * _INTERVAL_PER_STREAM_S, _READABLE_INTERVAL_S)
        interval_s = max(interval_s, num_streams / _MAX_RESPONSES_PER_S)
        self._next_send_time = self._loop.time() + interval_s
