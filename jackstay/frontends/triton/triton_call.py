"""A call that came from Triton to this process: tensors in, and tensors out."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from jackstay.frontends.triton.call import Call, Columns, Failure
from jackstay.types import OUTPUTS, RESPONSE_PER_SEQUENCE

_NUMPY_TYPES = {"BYTES": np.object_, "INT32": np.int32, "FP32": np.float32}


class TritonCall(Call):
    """Made inside `execute`, as the request's tensors live no longer than that."""

    def __init__(self, request: "pb_utils.InferenceRequest") -> None:
        tensors = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
        try:
            parameters = request.parameters()
        except UnicodeDecodeError as error:  # Raised here, it would fail the whole batch.
            parameters = error.object.decode(errors="replace")
        super().__init__(tensors, json.loads(parameters))
        if "num_return_sequences" in tensors and _reads_like_nvidia(request):
            self.parameters[RESPONSE_PER_SEQUENCE] = True
        self._sender = request.get_response_sender()

    def respond(self, content: Columns | Failure, is_last: bool) -> None:
        sender = self._sender
        if sender is None:
            return
        if is_last:
            # Triton keeps the model loaded, and so waits to shut down, while a sender is alive.
            self._sender = None
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_last else 0
        sender.send(_make_response(content), flags)

    def is_cancelled(self) -> bool:
        """Asks the Triton process, so it costs about as much as a response."""
        return self._sender is not None and self._sender.is_cancelled()


def _reads_like_nvidia(request: "pb_utils.InferenceRequest") -> bool:
    """Its clients read only the first element of a response, and know of no `finish_reason`.

    A request that names no outputs is given all of them.
    """
    names = set(request.requested_output_names())
    return {"text_output", "sequence_index"} <= names and "finish_reason" not in names


def _make_response(content: Columns | Failure) -> "pb_utils.InferenceResponse":
    if isinstance(content, tuple):
        message, code = content
        # Triton adds `TritonError` to its module only after it has imported ours.
        error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
        return pb_utils.InferenceResponse(error=error)
    return pb_utils.InferenceResponse([_make_tensor(*output) for output in content.items()])


def _make_tensor(name: str, column: list[Any]) -> "pb_utils.Tensor":
    """Shaped as NVIDIA's clients read them: `text_output[0]`, but `sequence_index[0][0]`."""
    datatype, dims = OUTPUTS[name]
    array = np.array(column, _NUMPY_TYPES[datatype])
    return pb_utils.Tensor(name, array[:, None] if dims == (1,) else array)
