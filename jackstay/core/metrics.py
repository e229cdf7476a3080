"""What a server counts. A front end may publish it."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Metrics:
    queue_depth: int = 0
    replies: int = 0
    cancellations: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    forced_tokens: int = 0
    retries: int = 0
    failed_checks: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    """By `JackstayError.code`."""
    time_to_first_token_seconds: list[float] = field(default_factory=list)
    guide_compile_seconds: list[float] = field(default_factory=list)
    """Like the times to first token, only those that are not yet published."""
