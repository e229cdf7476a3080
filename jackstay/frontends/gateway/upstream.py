"""The gateway's gRPC connection to Triton."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from jackstay.client.transports import Transport
from jackstay.client.transports.base import PROBE_TIMEOUT_S
from jackstay.client.transports.triton import DEFAULT_MODEL, read_error, to_outputs
from jackstay.client.transports.triton_grpc import encode_request
from jackstay.errors import JackstayError, RequestError, UnavailableError
from jackstay.frontends.triton.drain import Drain
from jackstay.triton_wire import InferChannel, read_outputs
from jackstay.types import TENANT, Output, Request


class Upstream(Transport):
    """Calls Triton for one tenant, whose name Triton hands on to the model as a parameter."""

    name = "Triton"

    def __init__(self, address: str, tenant: str, drain: Drain) -> None:
        self.triton = InferChannel(address, [(TENANT, tenant)] if tenant else [])
        self._drain = drain

    async def infer(self, message: Any) -> AsyncGenerator[Any, None]:
        """Yield the `ModelInferResponse`s to a `ModelInferRequest`. Closing it cancels."""
        try:
            async with aclosing(self.triton.infer(message)) as responses:
                async for response in responses:
                    if response.error_message:
                        # Our models tag their errors. Triton's own are about the request's tensors.
                        raise read_error(response.error_message, untagged=RequestError)
                    yield response.infer_response
        except grpc.aio.AioRpcError:
            raise explain_no_answer(self._drain) from None

    async def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        async with aclosing(self.infer(encode_request(request, DEFAULT_MODEL))) as responses:
            async for response in responses:
                if outputs := to_outputs(read_outputs(response)):
                    yield outputs

    async def is_ready(self) -> bool:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self.triton.channel)
        question = service_pb2.ModelReadyRequest(name=DEFAULT_MODEL)
        try:
            return (await stub.ModelReady(question, timeout=PROBE_TIMEOUT_S)).ready
        except grpc.aio.AioRpcError:
            return False

    async def aclose(self) -> None:
        await self.triton.channel.close()


def explain_no_answer(drain: Drain) -> JackstayError:
    if drain.has_begun:
        return UnavailableError("The server is shutting down, and could not finish this request.")
    return UnavailableError("No answer from Triton: it is still loading, or it has failed.")
