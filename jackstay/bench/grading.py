"""Whether a reply is right: by its gold values, and by the accepted arguments of a call.

The second follows the Berkeley Function Calling Leaderboard's rules.
"""

import json
import re
from typing import Any


def is_right(reply: str, gold: Any, accepted_arguments: dict[str, list[Any]] | None) -> bool:
    """Either standard may be None. A reply that is no JSON is taken as a text."""
    try:
        value = json.loads(reply)
    except ValueError:
        value = reply.strip()
    if gold is not None and not _has_gold(value, gold):
        return False
    return accepted_arguments is None or (
        isinstance(value, dict) and _is_accepted(value.get("arguments"), accepted_arguments)
    )


def _has_gold(value: Any, gold: Any) -> bool:
    """An object may have keys that its gold does not grade. One that is absent counts as null."""
    match value, gold:
        case dict(), dict():
            return all(_has_gold(value.get(key), right) for key, right in gold.items())
        case list(), list():
            return len(value) == len(gold) and all(map(_has_gold, value, gold))
        case _:
            return _is_accepted(value, gold)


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
