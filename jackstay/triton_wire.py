"""Triton's gRPC protocol, for whoever calls a model: tensors as bytes, and the stream of responses.

This path is timed, so messages are built directly, without numpy.
"""

import struct
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

_STRUCT_CODES = {"BOOL": "?", "INT32": "i", "INT64": "q", "UINT64": "Q", "FP32": "f"}
_LENGTH = struct.Struct("<I")
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # By default the wait grows to two minutes, during which a restarted server goes unnoticed.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
]


class InferChannel:
    """A connection to Triton. It belongs to the event loop that made it."""

    def __init__(
        self,
        address: str,
        metadata: Sequence[tuple[str, str]] = (),
        credentials: grpc.ChannelCredentials | None = None,
        use_proxy: bool = False,
    ) -> None:
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(use_proxy))]
        self.channel = (
            grpc.aio.secure_channel(address, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(address, options)
        )
        self.metadata = tuple(metadata)
        # On the wire this equals the stub's two-way stream with one message, in fewer steps.
        self._call = self.channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    async def infer(self, message: Any) -> AsyncGenerator[Any, None]:
        """Yield the `ModelStreamInferResponse`s to a `ModelInferRequest`. Closing it cancels.

        Each request is a call of its own, since Triton cancels only whole calls. The model's
        errors come as `error_message`; those of the connection raise `grpc.aio.AioRpcError`.
        """
        call = self._call(message, metadata=self.metadata)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response
        finally:
            call.cancel()


def add_input(message: Any, name: str, datatype: str, elements: list[Any], rows: int = 0) -> None:
    """Add a tensor for a batch of one: flat, or cut into `rows` rows."""
    shape = (1, rows, len(elements) // rows) if rows else (1, len(elements))
    message.inputs.add(name=name, datatype=datatype, shape=shape)
    message.raw_input_contents.append(pack(datatype, elements))


def read_outputs(response: Any) -> dict[str, list[Any]]:
    """The tensors of a `ModelInferResponse` by name, each one flat."""
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {tensor.name: unpack(tensor.datatype, raw) for tensor, raw in outputs}


def pack(datatype: str, elements: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, elements))
    return struct.pack(f"<{len(elements)}{_STRUCT_CODES[datatype]}", *elements)


def unpack(datatype: str, raw: bytes) -> list[Any]:
    if datatype != "BYTES":
        return memoryview(raw).cast(_STRUCT_CODES[datatype]).tolist()  # type: ignore[call-overload]
    texts, end = [], 0
    while end < len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        texts.append(raw[start:end].decode())
    return texts
