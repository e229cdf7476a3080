"""From input tensors to a `Request`. Those that are unknown or out of range are refused by name."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from jackstay.core.validation import explain
from jackstay.errors import RequestError
from jackstay.types import INPUTS, TENANT, Request

# Triton's `/generate` echoes the request's `id`, yet passes it on as well.
_KNOWN_PARAMETERS = ("id", TENANT)
_OLD_NAMES = {"random_seed": "seed", "min_length": "min_tokens", "prompt": "text_input"}


def read_request(tensors: dict[str, list[list[Any]]], parameters: Iterable[str]) -> Request:
    """`tensors` have their batch dimension. Triton makes a parameter of a key it does not know."""
    for name in parameters:
        if name not in _KNOWN_PARAMETERS:
            raise unknown_input(name)
    values = {}
    for name, rows in tensors.items():
        if len(rows) != 1:
            raise RequestError(f"`{name}` holds a batch of {len(rows)}. Send each as one request.")
        values[name] = rows[0] if INPUTS[name].dims == (-1,) else rows[0][0]
    try:
        return Request.model_validate(values)
    except ValidationError as error:
        raise RequestError(explain(error)) from None


def unknown_input(name: str) -> RequestError:
    if name in INPUTS:
        return RequestError(f"Send `{name}` as an input tensor, not as a request parameter.")
    similar = difflib.get_close_matches(name[:100], INPUTS, n=1, cutoff=0.75)
    meant = _OLD_NAMES.get(name) or next(iter(similar), None)
    hint = f" Did you mean `{meant}`?" if meant else ""
    return RequestError(f"`{name[:100]}` is not an input of this model.{hint}")
