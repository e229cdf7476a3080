"""A call with several rows of inputs: each row is a request, and `batch_index` says which."""

import secrets
from functools import partial
from operator import attrgetter

from jackstay.core.outbox import Send
from jackstay.core.pipeline import Pipeline
from jackstay.core.tasks import run_together
from jackstay.types import Output, Request


async def answer_batch(
    pipeline: Pipeline, rows: list[Request], send: Send, tenant: str, is_joined: bool
) -> None:
    """Each row has its own responses, since NVIDIA's clients read only a response's first element,
    unless `is_joined` asks for one response in all. The first failure ends the whole call."""
    if len(rows) == 1:
        await pipeline.answer(rows[0], send, tenant)
        return
    num_unfinished = len(rows)
    joined: list[Output] = []

    def send_row(batch_index: int, outputs: list[Output], is_last: bool) -> None:
        nonlocal num_unfinished
        num_unfinished -= is_last
        for output in outputs:
            output.batch_index = batch_index
        if is_joined:
            joined.extend(outputs)
        else:
            send(outputs, not num_unfinished)

    batch_id = secrets.token_hex(16)
    for row in rows:
        row.batch_id = row.batch_id or batch_id
    await run_together(
        [pipeline.answer(row, partial(send_row, at), tenant) for at, row in enumerate(rows)]
    )
    if is_joined:
        send(sorted(joined, key=attrgetter("batch_index")), True)
