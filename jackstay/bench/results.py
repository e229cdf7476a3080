"""The figures of a run. `Results` is also the JSON file."""

import math
from collections import Counter
from statistics import fmean
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from jackstay.bench.timing import Outcome, Turn

_MONOTONOUS_SHARE = 0.8


class Percentiles(BaseModel):
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: list[float]) -> Self | None:
        if not values:
            return None
        p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
        return cls(p50=p50, p90=p90, p99=p99)


class Measurement(BaseModel):
    """One server in one cell. Times and tokens are those of its valid replies."""

    num_requests: int
    elapsed_s: float
    valid_per_s: float
    valid_share: float
    num_right: int | None
    """None if no row is graded."""
    num_distinct: int
    first_token_s: Percentiles | None
    latency_s: Percentiles | None
    tokens_per_reply: float | None
    cached_share: float | None
    """Of the prompt tokens, as far as the server reports them."""
    faults: dict[str, int]
    ratio: float | None = None
    """`valid_per_s` over the best rival's. None without a rival that gave a valid reply."""

    @classmethod
    def of(cls, turns: list[Turn]) -> Self:
        judged = [(outcome, outcome.fault) for turn in turns for outcome in turn.outcomes]
        valid = [outcome for outcome, fault in judged if not fault]
        counts = [outcome.last for outcome in valid if outcome.last]
        num_input_tokens = sum(count.num_input_tokens for count in counts)
        num_cached_tokens = sum(count.num_cached_tokens for count in counts)
        is_graded = any(outcome.row.is_graded for outcome, _ in judged)
        elapsed_s = sum(turn.elapsed_s for turn in turns)
        return cls(
            num_requests=len(judged),
            elapsed_s=elapsed_s,
            valid_per_s=len(valid) / elapsed_s,
            valid_share=len(valid) / len(judged),
            num_right=sum(o.is_right for o in valid) if is_graded else None,
            num_distinct=len({outcome.text for outcome in valid}),
            first_token_s=Percentiles.of([o.first_token_s for o in valid if o.first_token_s]),
            latency_s=Percentiles.of([outcome.latency_s for outcome in valid]),
            tokens_per_reply=fmean(p.num_output_tokens for p in counts) if counts else None,
            cached_share=num_cached_tokens / num_input_tokens if num_input_tokens else None,
            faults=Counter(fault for _, fault in judged if fault),
        )


class Cell(BaseModel):
    workload: str
    is_guided: bool
    concurrency: int
    servers: dict[str, Measurement]

    def compare(self, rivals: dict[str, list[str]]) -> None:
        for name, others in rivals.items():
            if best := max((self.servers[other].valid_per_s for other in others), default=0):
                self.servers[name].ratio = self.servers[name].valid_per_s / best


class Answers(BaseModel):
    """What one server said over every row of a workload, the warm-up's too."""

    workload: str
    server: str
    num_replies: int
    num_graded: int
    num_right: int
    num_distinct: int
    is_monotonous: bool
    """Nearly all replies are the same. Drafts guess such replies whole, which inflates the rate."""

    @classmethod
    def of(cls, workload: str, server: str, outcomes: list[Outcome]) -> Self:
        counts = Counter(outcome.text for outcome in outcomes if not outcome.fault)
        num_commonest = max(counts.values(), default=0)
        return cls(
            workload=workload,
            server=server,
            num_replies=counts.total(),
            num_graded=sum(outcome.row.is_graded for outcome in outcomes),
            num_right=sum(outcome.is_right for outcome in outcomes),
            num_distinct=len(counts),
            is_monotonous=num_commonest > max(_MONOTONOUS_SHARE * counts.total(), 2),
        )


class Summary(BaseModel):
    """One server's ratios over the guided cells, or over the others."""

    server: str
    is_guided: bool
    num_cells: int
    geometric_mean: float
    lowest: float

    @classmethod
    def of(cls, server: str, is_guided: bool, cells: list[Cell]) -> Self | None:
        measured = (cell.servers[server] for cell in cells if cell.is_guided == is_guided)
        ratios = [measurement.ratio for measurement in measured if measurement.ratio is not None]
        if not ratios:
            return None
        return cls(
            server=server,
            is_guided=is_guided,
            num_cells=len(ratios),
            geometric_mean=math.prod(ratios) ** (1 / len(ratios)),
            lowest=min(ratios),
        )


class Results(BaseModel):
    format_version: Literal[2] = 2
    servers: dict[str, str]
    """Each server's URL."""
    peers: list[str]
    is_streamed: bool
    is_tagged: bool
    cells: list[Cell]
    answers: list[Answers]
    summaries: list[Summary]
