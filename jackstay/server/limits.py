"""What one server accepts. Each field is also a flag of `jackstay serve`."""

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_queue_size: PositiveInt = 1024
    """Sequences in flight, running or waiting, before new requests are turned away."""
    request_timeout_s: PositiveFloat = 600
    """The longest that a request may take."""
    default_max_tokens: PositiveInt = 4096
    """The longest reply to a request that sets no `max_tokens`."""
    max_attempts: PositiveInt = 6
    """Tries at a reply whose guide only the final check can enforce."""
