"""One of Triton's requests: its tensors in, and its responses out."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

from jackstay.errors import JackstayError
from jackstay.wire import OUTPUTS, Piece

_NUMPY_TYPES = {"BYTES": np.object_, "INT32": np.int32}
_OUTPUT_TYPES = [(name, _NUMPY_TYPES[tensor.datatype]) for name, tensor in OUTPUTS.items()]
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Triton turns these back into 400, 503 and 500. It has no code for 504, and calls its own
# timeouts unavailable too.
_ERROR_CODES = {400: "INVALID_ARG", 503: "UNAVAILABLE", 504: "UNAVAILABLE"}


class Call:
    """Made inside `execute`, as the request's tensors live no longer than that."""

    def __init__(self, request: "pb_utils.InferenceRequest") -> None:
        self.tensors = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
        self.parameters = json.loads(request.parameters())
        self._sender = request.get_response_sender()

    def send(self, pieces: list[Piece], is_last: bool) -> None:
        tensors = [
            pb_utils.Tensor(name, np.array([getattr(piece, name) for piece in pieces], dtype))
            for name, dtype in _OUTPUT_TYPES
        ]
        self._send(pb_utils.InferenceResponse(tensors), is_last)

    def fail(self, error: JackstayError) -> None:
        code = _ERROR_CODES.get(error.http_status, "INTERNAL")
        # Triton passes the message on as a C string.
        message = error.to_wire().encode(errors="backslashreplace").decode().replace("\0", r"\0")
        self._send_error(message, code)

    def confirm_cancelled(self) -> None:
        self._send_error("The request was cancelled.", "CANCELLED")

    def is_cancelled(self) -> bool:
        """Asks the Triton process, so it costs about as much as a response."""
        return self._sender is not None and self._sender.is_cancelled()

    def _send_error(self, message: str, code: str) -> None:
        # Triton adds `TritonError` to its module only after it has imported ours.
        error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
        self._send(pb_utils.InferenceResponse(error=error), True)

    def _send(self, response: "pb_utils.InferenceResponse", is_last: bool) -> None:
        sender = self._sender
        if sender is None:
            return
        if is_last:
            # Triton keeps the model loaded, and so waits to shut down, while a sender is alive.
            self._sender = None
        sender.send(response, _FINAL if is_last else 0)
