"""Triton's gRPC stream. This path is timed, so messages are built directly, without numpy."""

import asyncio
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from jackstay import errors
from jackstay.client.access import GRPC_KEY_HEADER, bearer
from jackstay.client.transports.base import PROBE_TIMEOUT_S, Transport, key_refused, unreachable
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.triton import DEFAULT_MODEL, input_values, read_error, to_pieces
from jackstay.types import INPUTS, Output, Request

_STRUCT_CODES = {"BOOL": "?", "INT32": "i", "UINT64": "Q", "FP32": "f"}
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


class TritonGrpc(Transport):
    """One channel, and one call per request, since Triton cancels only whole calls."""

    def __init__(self, endpoint: Endpoint, model: str | None, request_id: str = "") -> None:
        super().__init__(endpoint)
        self._model = model or DEFAULT_MODEL
        self._request_id = request_id
        self._metadata = ((GRPC_KEY_HEADER, bearer(endpoint.api_key)),) if endpoint.api_key else ()
        self._loop: asyncio.AbstractEventLoop | None = None

    def _connect(self) -> None:
        """A channel belongs to the event loop that made it."""
        if self._loop is (loop := asyncio.get_running_loop()):
            return
        self._loop = loop
        self._channel = _open_channel(self.endpoint)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        # On the wire this equals the stub's two-way stream with one message, in fewer steps.
        self._infer = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    async def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        async with aclosing(
            self.infer(encode_request(request, self._model, self._request_id))
        ) as responses:
            async for response in responses:
                if pieces := _decode(response):
                    yield pieces

    async def infer(self, message: Any) -> AsyncGenerator[Any, None]:
        """Yield the `ModelInferResponse`s to any `ModelInferRequest`. Closing it cancels."""
        self._connect()
        call = self._infer(message, metadata=self._metadata)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                if response.error_message:
                    raise read_error(response.error_message)
                yield response.infer_response
        except grpc.aio.AioRpcError as error:
            raise self._explain(error) from None
        finally:
            call.cancel()

    async def is_ready(self) -> bool:
        self._connect()
        question = service_pb2.ModelReadyRequest(name=self._model)
        try:
            answer = await self._stub.ModelReady(
                question, metadata=self._metadata, timeout=PROBE_TIMEOUT_S
            )
        except grpc.aio.AioRpcError:
            return False
        return answer.ready

    async def aclose(self) -> None:
        if self._loop is asyncio.get_running_loop():
            self._loop = None
            await self._channel.close()

    def _explain(self, error: grpc.aio.AioRpcError) -> errors.JackstayError:
        code, details = error.code(), error.details() or error.code().name
        refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
        if code in refusals or "protocol is restricted" in details:  # Triton calls it UNAVAILABLE.
            return key_refused(self.endpoint)
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return unreachable(self.endpoint, details)
        return read_error(f"{self.endpoint.url} answered {code.name}: {details}")


def _open_channel(endpoint: Endpoint) -> grpc.aio.Channel:
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not endpoint.is_loopback))]
    if not endpoint.uses_tls:
        return grpc.aio.insecure_channel(endpoint.address, options)
    roots = endpoint.ca_file.read_bytes() if endpoint.ca_file else None
    return grpc.aio.secure_channel(endpoint.address, grpc.ssl_channel_credentials(roots), options)


def encode_request(request: Request, model: str, request_id: str = "") -> Any:
    message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, value in input_values(request).items():
        datatype = INPUTS[name].datatype
        elements = value if isinstance(value, list) else [value]
        message.inputs.add(name=name, datatype=datatype, shape=(1, len(elements)))
        try:
            message.raw_input_contents.append(pack(datatype, elements))
        except (UnicodeEncodeError, OverflowError, struct.error) as error:
            raise errors.RequestError(f"{name} cannot be sent: {error}") from None
    return message


def _decode(response: Any) -> list[Output]:
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return to_pieces({tensor.name: unpack(tensor.datatype, raw) for tensor, raw in outputs})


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
