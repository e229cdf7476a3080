"""Triton's gRPC stream."""

import asyncio
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from jackstay import errors
from jackstay.client.access import GRPC_KEY_HEADER, bearer
from jackstay.client.transports.base import (
    PROBE_TIMEOUT_S,
    RemoteTransport,
    key_refused,
    unreachable,
)
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.triton import DEFAULT_MODEL, input_values, read_error, to_outputs
from jackstay.triton_wire import InferChannel, add_input, read_outputs
from jackstay.types import INPUTS, Output, Request


class TritonGrpc(RemoteTransport):
    def __init__(self, endpoint: Endpoint, model: str | None, request_id: str = "") -> None:
        super().__init__(endpoint)
        self._model = model or DEFAULT_MODEL
        self._request_id = request_id
        self._loop: asyncio.AbstractEventLoop | None = None

    def _connect(self) -> None:
        """A channel belongs to the event loop that made it."""
        if self._loop is (loop := asyncio.get_running_loop()):
            return
        self._loop = loop
        self._triton = _open_channel(self.endpoint)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._triton.channel)

    async def send_batch(self, rows: list[Request]) -> list[Output]:
        """Send requests that differ only in their prompts as the rows of one call.

        Each output's `batch_index` says which row it answers.
        """
        responses = self._infer(_encode_batch(rows, self._model, self._request_id))
        outputs = [output async for response in responses for output in response]
        num_finished = sum(1 for output in outputs if output.finish_reason)
        if num_finished < sum(row.num_sequences for row in rows):
            raise errors.UnavailableError(f"{self.name} stopped before its replies were finished")
        return outputs

    def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        return self._infer(encode_request(request, self._model, self._request_id))

    async def _infer(self, message: Any) -> AsyncGenerator[list[Output], None]:
        self._connect()
        try:
            async with aclosing(self._triton.infer(message)) as responses:
                async for response in responses:
                    if response.error_message:
                        raise read_error(response.error_message)
                    if pieces := to_outputs(read_outputs(response.infer_response)):
                        yield pieces
        except grpc.aio.AioRpcError as error:
            raise self._explain(error) from None

    async def is_ready(self) -> bool:
        self._connect()
        question = service_pb2.ModelReadyRequest(name=self._model)
        try:
            answer = await self._stub.ModelReady(
                question, metadata=self._triton.metadata, timeout=PROBE_TIMEOUT_S
            )
        except grpc.aio.AioRpcError:
            return False
        return answer.ready

    async def aclose(self) -> None:
        if self._loop is asyncio.get_running_loop():
            self._loop = None
            await self._triton.channel.close()

    def _explain(self, error: grpc.aio.AioRpcError) -> errors.JackstayError:
        code, details = error.code(), error.details() or error.code().name
        refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
        if code in refusals or "protocol is restricted" in details:  # Triton calls it UNAVAILABLE.
            return key_refused(self.endpoint)
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return unreachable(self.endpoint, details)
        return read_error(f"{self.endpoint.url} answered {code.name}: {details}")


def _open_channel(endpoint: Endpoint) -> InferChannel:
    metadata = [(GRPC_KEY_HEADER, bearer(endpoint.api_key))] if endpoint.api_key else []
    roots = endpoint.ca_file.read_bytes() if endpoint.ca_file else None
    credentials = grpc.ssl_channel_credentials(roots) if endpoint.uses_tls else None
    return InferChannel(endpoint.address, metadata, credentials, not endpoint.is_loopback)


def encode_request(request: Request, model: str, request_id: str = "") -> Any:
    message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, value in input_values(request).items():
        elements = value if isinstance(value, list) else [value]
        try:
            add_input(message, name, INPUTS[name].datatype, elements)
        except (UnicodeEncodeError, OverflowError, struct.error) as error:
            raise errors.RequestError(f"{name} cannot be sent: {error}") from None
    return message


def _encode_batch(rows: list[Request], model: str, request_id: str) -> Any:
    batch, *others = (encode_request(row, model, request_id) for row in rows)
    for at, tensor in enumerate(batch.inputs):
        tensor.shape[0] = len(rows)
        batch.raw_input_contents[at] += b"".join(row.raw_input_contents[at] for row in others)
    return batch
