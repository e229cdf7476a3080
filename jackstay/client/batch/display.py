"""A batch's progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jackstay.client.batch.progress import Progress

_LOG_PERIOD_S = 10


class ProgressDisplay:
    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False
        )
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._progress: Progress | None = None
        self._num_messages_shown = 0
        self._start_time = self._log_time = 0.0

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._progress is None:
            self._progress, self._start_time, self._log_time = progress, now, now
        if progress.preparation:  # The rate is that of the rows alone.
            self._start_time = now
        for message in progress.messages[self._num_messages_shown :]:
            self._console.print(message, soft_wrap=True)
        self._num_messages_shown = len(progress.messages)
        if self._console.is_interactive:
            line = Table.grid(padding=(0, 1))
            bar = ProgressBar(progress.num_rows, progress.num_finished, width=20)
            line.add_row(bar, Text(self._describe(progress)))
            self._live.update(line, refresh=True)
        elif now - self._log_time >= _LOG_PERIOD_S:
            self._log_time = now
            self._console.print(self._describe(progress), soft_wrap=True)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._progress is not None:
            self._console.print(self._describe(self._progress), soft_wrap=True)
            if counts := self._progress.report.describe_counts():
                self._console.print(counts, soft_wrap=True)

    def _describe(self, progress: Progress) -> str:
        parts = [f"{progress.num_finished:,} of {progress.num_rows:,} rows"]
        if progress.num_resumed:
            parts.append(f"{progress.num_resumed:,} from an earlier run")
        parts.append(f"{progress.num_failed:,} failed")
        if progress.num_cut:
            parts.append(f"{progress.num_cut:,} cut at the token limit")
        if num_new := progress.num_finished - progress.num_resumed:
            rate = num_new / (time.monotonic() - self._start_time)
            parts.append(f"{rate:,.1f} rows/s")
            if num_left := progress.num_rows - progress.num_finished:
                parts.append(f"{timedelta(seconds=round(num_left / rate))} left")
        if progress.preparation:
            parts.append(progress.preparation)
        if progress.num_waiting:
            parts.append("waiting for the server")
        return ", ".join(parts)
