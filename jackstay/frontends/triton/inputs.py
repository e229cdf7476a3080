"""Reading a request's inputs, and refusing by name those that are unknown or do not go together."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from jackstay.errors import RequestError
from jackstay.types import INPUTS, Request

_MAX_REPORTED = 5
_OLD_NAMES = {"random_seed": "seed", "min_length": "min_tokens", "prompt": "text_input"}
_NEEDS = {
    "tools": "messages",
    "reply_prefix": "messages",
    "guided_decoding_guide": "guided_decoding_guide_type",
    "extra_properties": "guided_decoding_guide_type",
    "describe_guide": "guided_decoding_guide_type",
}


def read_request(tensors: dict[str, list[list[Any]]], parameters: Iterable[str]) -> Request:
    """`tensors` have their batch dimension. Triton makes a parameter of a key it does not know."""
    for name in parameters:
        if name != "id":  # Triton echoes the request's id, yet passes it on as well.
            raise _unknown(name)
    values = {}
    for name, rows in tensors.items():
        if len(rows) != 1:
            raise RequestError(f"`{name}` holds a batch of {len(rows)}. Send each as one request.")
        values[name] = rows[0] if INPUTS[name].dims == (-1,) else rows[0][0]
    try:
        request = Request.model_validate(values)
    except ValidationError as error:
        raise RequestError(explain(error)) from None
    _check_combination(request)
    return request


def explain(error: ValidationError, *parents: str) -> str:
    """Name each fault's place, and leave out the values: they may hold a prompt."""
    faults = error.errors(include_url=False, include_input=False)[:_MAX_REPORTED]
    return " ".join(
        f"`{'.'.join(map(str, (*parents, *fault['loc'])))}`: {fault['msg']}." for fault in faults
    )


def _unknown(name: str) -> RequestError:
    if name in INPUTS:
        return RequestError(f"Send `{name}` as an input tensor, not as a request parameter.")
    similar = difflib.get_close_matches(name[:100], INPUTS, n=1, cutoff=0.75)
    meant = _OLD_NAMES.get(name) or next(iter(similar), None)
    hint = f" Did you mean `{meant}`?" if meant else ""
    return RequestError(f"`{name[:100]}` is not an input of this model.{hint}")


def _check_combination(request: Request) -> None:
    if (request.text_input is None) == (request.messages is None):
        raise RequestError("Send either `text_input` or `messages`.")
    for name, needed in _NEEDS.items():
        if getattr(request, name) and not getattr(request, needed):
            raise RequestError(f"`{name}` needs `{needed}`.")
    if request.grammar_engine not in (None, "", "auto") and not request.guided_decoding_guide_type:
        raise RequestError("`grammar_engine` needs `guided_decoding_guide_type`.")
    if request.exclude_input_in_output is False and request.text_input is None:
        raise RequestError("`exclude_input_in_output`: only `text_input` can be echoed.")
