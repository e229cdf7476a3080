"""What Triton's two protocols have in common."""

import json
import re
from typing import Any

from jackstay import errors
from jackstay.types import MODEL_NAMES, Output, Request, from_columns

DEFAULT_MODEL = MODEL_NAMES[1]
"""`ensemble` gives the same replies, by way of one more process."""

# Triton's own words for a server that is starting, full or going away. A gRPC stream gives no code.
_PASSING_STATE = re.compile(
    r"not ready|not at ready state|no available versions|shutting down|[Ss]erver is stopping"
    r"|maximum queue size|not healthy"
)


def input_values(request: Request) -> dict[str, Any]:
    """The tensors to send. Triton refuses an empty one, which means the same as none."""
    return {
        name: json.dumps(value) if isinstance(value, dict) else value
        for name, value in vars(request).items()
        if value not in (None, [])
    }


def to_outputs(columns: dict[str, Any]) -> list[Output]:
    """The empty output with which a silent stream tests its connection is dropped."""
    return [output for output in from_columns(columns) if output.has_news]


def read_error(
    message: str, untagged: type[errors.JackstayError] = errors.ServerError
) -> errors.JackstayError:
    is_passing = _PASSING_STATE.search(message)
    return errors.from_wire(message, errors.UnavailableError if is_passing else untagged)
