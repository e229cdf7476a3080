"""A short benchmark for the report: enough to see whether a server is far slower than it should be.

`jackstay bench` is the one to compare servers by.
"""

import statistics
import time
from contextlib import suppress
from dataclasses import dataclass

from jackstay.client.concurrency import for_each
from jackstay.errors import JackstayError
from jackstay.verify.subject import Subject

_MAX_TOKENS = 32
_NUM_CLIENTS = (1, 8)
_REQUESTS_PER_CLIENT = 2
_GUIDES = {"free text": (), "regex": ("regex", "([a-z]{1,12} ){64}")}


@dataclass(frozen=True)
class Timing:
    workload: str
    num_clients: int
    num_requests: int
    num_errors: int
    num_output_tokens: int
    tokens_per_s: float
    median_latency_s: float


async def measure_speed(subject: Subject) -> list[Timing]:
    return [await _time(subject, name, count) for name in _GUIDES for count in _NUM_CLIENTS]


async def _time(subject: Subject, workload: str, num_clients: int) -> Timing:
    latencies: list[float] = []
    lengths: list[int] = []

    async def ask(index: int) -> None:
        # Each prompt is different, so that no reply is a draft for the next.
        prompt = f"Story {num_clients}.{index}: once upon a time there was"
        start = time.perf_counter()
        with suppress(JackstayError):
            inputs = {"text_input": prompt, "max_tokens": _MAX_TOKENS, "allow_truncation": True}
            lengths.append((await subject.ask(*_GUIDES[workload], **inputs)).num_output_tokens)
        latencies.append(time.perf_counter() - start)

    num_requests = num_clients * _REQUESTS_PER_CLIENT
    start = time.perf_counter()
    await for_each(range(num_requests), ask, num_clients)
    return Timing(
        workload,
        num_clients,
        num_requests,
        num_errors=num_requests - len(lengths),
        num_output_tokens=sum(lengths),
        tokens_per_s=round(sum(lengths) / (time.perf_counter() - start), 1),
        median_latency_s=round(statistics.median(latencies), 3),
    )
