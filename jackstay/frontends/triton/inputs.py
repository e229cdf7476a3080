"""From input tensors to a `Request`. Those that are unknown or out of range are refused by name."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from jackstay.core.validation import explain
from jackstay.errors import RequestError
from jackstay.types import INPUTS, ONE_RESPONSE, RESPONSE_PER_SEQUENCE, TENANT, Request

# Triton's `/generate` echoes the request's `id`, yet passes it on as well.
_KNOWN_PARAMETERS = ("id", ONE_RESPONSE, RESPONSE_PER_SEQUENCE, TENANT)
_OLD_NAMES = {"random_seed": "seed", "min_length": "min_tokens", "prompt": "text_input"}


def read_requests(tensors: dict[str, list[list[Any]]], parameters: Iterable[str]) -> list[Request]:
    """One for each row of the batch. Triton makes a parameter of a key that it does not know."""
    for name in parameters:
        if name not in _KNOWN_PARAMETERS:
            raise unknown_input(name)
    if not all(tensors.values()):
        raise RequestError("Each input tensor needs at least one row.")
    num_rows = max(map(len, tensors.values()), default=1)
    try:
        return [Request.model_validate(_read_row(tensors, row)) for row in range(num_rows)]
    except ValidationError as error:
        raise RequestError(explain(error)) from None


def _read_row(tensors: dict[str, list[list[Any]]], row: int) -> dict[str, Any]:
    """Triton has checked that all the tensors have as many rows."""
    return {
        name: rows[row] if INPUTS[name].dims == (-1,) else rows[row][0]
        for name, rows in tensors.items()
    }


def unknown_input(name: str) -> RequestError:
    if name in INPUTS:
        return RequestError(f"Send `{name}` as an input tensor, not as a request parameter.")
    similar = difflib.get_close_matches(name[:100], INPUTS, n=1, cutoff=0.75)
    meant = _OLD_NAMES.get(name) or next(iter(similar), None)
    hint = f" Did you mean `{meant}`?" if meant else ""
    return RequestError(f"`{name[:100]}` is not an input of this model.{hint}")
