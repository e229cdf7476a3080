"""A request's tensors, and the means to respond to it."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from functools import cached_property
from itertools import chain, islice
from typing import Any, TypeVar

from jackstay.errors import JackstayError
from jackstay.types import ONE_RESPONSE, RESPONSE_PER_SEQUENCE, Output, to_columns

Columns = dict[str, list[Any]]
"""The elements of each output tensor that is sent."""
Failure = tuple[str, str]
"""A message, and the name of Triton's error code."""

POLL_INTERVAL_S = 0.1
# Checking one call for cancellation is a round trip to Triton, so each poll checks only some.
_MAX_POLLS = 32
# Triton has no code for 504, and calls its own timeouts unavailable too. A gRPC stream loses the
# code in any case, so the gateway and the clients go by the tag in the message.
_ERROR_CODES = {400: "INVALID_ARG", 503: "UNAVAILABLE", 504: "UNAVAILABLE"}
# An input, and the outputs that its sender reads even where they hold only defaults.
_EXPECTED_OUTPUTS = {
    "num_return_sequences": ("sequence_index",),
    "score_options": ("cum_log_probs",),
    "return_log_probs": ("cum_log_probs", "output_log_probs"),
}


class Call(ABC):
    def __init__(self, tensors: dict[str, list[list[Any]]], parameters: dict[str, Any]) -> None:
        self.tensors = tensors
        self.parameters = parameters

    def send(self, outputs: list[Output], is_last: bool) -> None:
        if RESPONSE_PER_SEQUENCE in self.parameters and ONE_RESPONSE not in self.parameters:
            for output in outputs[:-1]:
                self.respond(to_columns([output], self._expected_outputs), is_last=False)
            outputs = outputs[-1:]
        self.respond(to_columns(outputs, self._expected_outputs), is_last)

    @cached_property
    def _expected_outputs(self) -> set[str]:
        given = [name for name in _EXPECTED_OUTPUTS if any(chain(*self.tensors.get(name, ())))]
        expected = {output for name in given for output in _EXPECTED_OUTPUTS[name]}
        is_batch = any(len(rows) > 1 for rows in self.tensors.values())
        return expected | {"batch_index"} if is_batch else expected

    def fail(self, error: JackstayError) -> None:
        # Triton passes the message on as a C string.
        message = error.to_wire().encode(errors="backslashreplace").decode().replace("\0", r"\0")
        self.respond((message, _ERROR_CODES.get(error.http_status, "INTERNAL")), is_last=True)

    def confirm_cancelled(self) -> None:
        self.respond(("The request was cancelled.", "CANCELLED"), is_last=True)

    @abstractmethod
    def respond(self, content: Columns | Failure, is_last: bool) -> None:
        """After the last response, any more are dropped."""

    @abstractmethod
    def is_cancelled(self) -> bool: ...


_Call = TypeVar("_Call", bound=Call)


def poll_cancelled(calls: OrderedDict[_Call, Any]) -> list[_Call]:
    """Check the calls that were checked longest ago, and return the cancelled ones."""
    asked = list(islice(calls, _MAX_POLLS))
    for call in asked:
        calls.move_to_end(call)
    return [call for call in asked if call.is_cancelled()]
