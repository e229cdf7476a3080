"""Sends rows to one server, a fixed number at a time, and records what came back and when."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from jackstay import types
from jackstay.bench.grading import is_right
from jackstay.bench.workload import Row
from jackstay.client.concurrency import for_each
from jackstay.client.transports import Transport
from jackstay.errors import JackstayError


@dataclass
class Outcome:
    row: Row
    text: str = ""
    first_token_s: float | None = None
    latency_s: float = 0
    last: types.Output | None = None
    error: JackstayError | None = None

    @property
    def fault(self) -> str | None:
        """Why the reply is not valid. Without a guide, any reply that arrives is."""
        if self.error or not self.last:
            return str(self.error)
        if self.row.guide and self.last.finish_reason == "length":
            return "max_tokens cut the reply"
        if self.row.guide and not self.row.guide.matches(self.text):
            return "the reply does not fit its schema"
        return None

    @property
    def is_right(self) -> bool:
        row = self.row
        return (
            row.is_graded
            and not self.fault
            and is_right(self.text, row.gold, row.accepted_arguments)
        )


class Turn(NamedTuple):
    outcomes: list[Outcome]
    elapsed_s: float


async def take_turn(
    transport: Transport, rows: list[Row], concurrency: int, tag: str, inputs: dict[str, Any]
) -> Turn:
    """`inputs` are laid over each row's request."""
    outcomes = [Outcome(row) for row in rows]
    requests = [row.to_request(tag).model_copy(update=inputs) for row in rows]
    pairs = zip(requests, outcomes, strict=True)
    start = time.perf_counter()
    await for_each(pairs, lambda pair: _send(transport, *pair), concurrency)
    return Turn(outcomes, time.perf_counter() - start)


async def _send(transport: Transport, request: types.Request, outcome: Outcome) -> None:
    start = time.perf_counter()
    try:
        async for outputs in transport.send(request):
            outcome.text += "".join(output.text_output for output in outputs)
            outcome.last = outputs[-1]
            if request.stream and outcome.text and outcome.first_token_s is None:
                outcome.first_token_s = time.perf_counter() - start
    except JackstayError as error:
        outcome.error = error
    outcome.latency_s = time.perf_counter() - start
