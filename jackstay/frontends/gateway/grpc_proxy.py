"""The public gRPC port: checks a call's key, then passes its messages to Triton and back."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from jackstay.client.access import GRPC_KEY_HEADER, KEY_HEADER
from jackstay.errors import AuthenticationError
from jackstay.frontends.gateway.access import NO_TENANT, AccessPolicy
from jackstay.frontends.gateway.upstream import Upstream, explain_no_answer
from jackstay.types import TENANT

_TRITON = "/inference.GRPCInferenceService/"
_HEALTH_METHODS = {
    "/grpc.health.v1.Health/Check",
    *(_TRITON + name for name in ("ServerLive", "ServerReady", "ModelReady")),
}
_INFER_METHODS = {_TRITON + "ModelInfer", _TRITON + "ModelStreamInfer"}
_WITHHELD_METADATA = {GRPC_KEY_HEADER, KEY_HEADER, TENANT, "user-agent"}


class GrpcProxy(grpc.GenericRpcHandler):
    def __init__(
        self, policy: AccessPolicy, upstreams: Mapping[str, Upstream], internal_model: str | None
    ) -> None:
        self._policy = policy
        self._upstreams = upstreams
        self._internal_model = internal_model

    async def listen(self, address: str) -> grpc.aio.Server:
        options = [
            ("grpc.max_receive_message_length", self._policy.max_body_bytes),
            # By default a second server could bind the same port, and take half of the calls.
            ("grpc.so_reuseport", 0),
        ]
        server = grpc.aio.server(handlers=[self], options=options)
        server.add_insecure_port(address)
        await server.start()
        return server

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        """On the wire every method is a two-way stream, so one handler serves them all."""
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, details.method))

    async def _serve(self, method: str, _: Any, context: grpc.aio.ServicerContext) -> None:
        metadata = dict(context.invocation_metadata())
        try:
            triton = self._upstreams[self._authenticate(method, metadata)].triton
        except AuthenticationError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, error.to_wire())
        passed = [item for item in metadata.items() if item[0] not in _WITHHELD_METADATA]
        call = triton.channel.stream_stream(method)(metadata=(*passed, *triton.metadata))
        sending = asyncio.create_task(self._send_requests(method, context, call))
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                await context.write(response)
        except grpc.aio.AioRpcError as error:
            # The transport's own errors quote the path of Triton's socket.
            is_lost = triton.channel.get_state() != grpc.ChannelConnectivity.READY
            details = (
                explain_no_answer(self._policy.drain).to_wire() if is_lost else error.details()
            )
            await context.abort(error.code(), details)
        finally:
            sending.cancel()
            call.cancel()

    def _authenticate(self, method: str, metadata: dict[str, str]) -> str:
        if method in _HEALTH_METHODS:
            return NO_TENANT
        authorization = metadata.get(GRPC_KEY_HEADER) or metadata.get(KEY_HEADER, "")
        return self._policy.keyring.authenticate(authorization)

    async def _send_requests(
        self, method: str, context: grpc.aio.ServicerContext, call: grpc.aio.StreamStreamCall
    ) -> None:
        is_screened = self._internal_model and method in _INFER_METHODS
        # Writing fails once Triton has ended the call, and the reading side reports why.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while (request := await context.read()) is not grpc.aio.EOF:
                await call.write(self._screen(request) if is_screened else request)
            await call.done_writing()

    def _screen(self, request: bytes) -> bytes:
        """Turn a request for the internal model into one for a model that does not exist.

        Triton then refuses it in the form that the method needs, and a stream stays open.
        """
        try:
            message = service_pb2.ModelInferRequest.FromString(request)
        except DecodeError:
            return b""
        # Triton reads the name as a C string.
        if message.model_name.partition("\0")[0] != self._internal_model:
            return request
        refusal = f"{self._internal_model} (closed to clients: call ensemble)"
        return service_pb2.ModelInferRequest(model_name=refusal, id=message.id).SerializeToString()
