"""Whether a call has the right arguments, by the Berkeley Function Calling Leaderboard's rules."""

import json
import re
from typing import Any


def is_right_call(reply: str, accepted: dict[str, list[Any]]) -> bool:
    """`reply` is JSON of the form {"name": ..., "arguments": {...}}."""
    try:
        call = json.loads(reply)
    except ValueError:
        return False
    return isinstance(call, dict) and _is_accepted(call.get("arguments"), accepted)


def _is_accepted(value: Any, accepted: Any) -> bool:
    match value, accepted:
        case dict(), dict():  # At every depth, an object lists the options for each of its keys.
            return value.keys() <= accepted.keys() and all(
                any(_is_accepted(value[key], option) for option in options)
                if key in value
                else "" in options
                for key, options in accepted.items()
            )
        case list(), list():
            return len(value) == len(accepted) and all(map(_is_accepted, value, accepted))
        case str(), str():
            return _plain(value) == _plain(accepted)
        case _:
            return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
