"""`python -m jackstay.frontends.gateway CONFIG_JSON`, as the supervisor starts it.

On SIGTERM it stops listening, finishes the replies in flight and exits.
"""

import signal
import socket
import sys
from contextlib import AsyncExitStack

import uvicorn
import uvloop
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jackstay.client.access import is_loopback, read_api_keys
from jackstay.errors import JackstayError, SetupError
from jackstay.frontends.gateway import v2
from jackstay.frontends.gateway.access import AccessPolicy, Keyring
from jackstay.frontends.gateway.config import GatewayConfig
from jackstay.frontends.gateway.grpc_proxy import GrpcProxy
from jackstay.frontends.gateway.http_proxy import HttpProxy
from jackstay.frontends.gateway.upstream import Upstream
from jackstay.frontends.openai import app as openai
from jackstay.frontends.triton.drain import Drain
from jackstay.types import MODEL_NAMES

_GRPC_GRACE_S = 1


async def serve(config: GatewayConfig) -> None:
    policy = AccessPolicy(
        Keyring(read_api_keys()),
        Drain(config.drain_file),
        config.max_body_bytes,
        is_loopback(config.host),
        config.allowed_hosts,
        config.allowed_origins,
    )
    upstreams = {
        tenant: Upstream(config.triton_grpc_address, tenant, policy.drain)
        for tenant in policy.keyring.tenants
    }
    apps = _create_apps(config, policy, upstreams)
    async with AsyncExitStack() as stack:
        for upstream in upstreams.values():
            await stack.enter_async_context(upstream)
        listeners = [stack.enter_context(_listen(config.host, port)) for port in apps]
        if config.grpc_port:
            host = f"[{config.host}]" if ":" in config.host else config.host
            proxy = GrpcProxy(policy, upstreams, config.internal_model)
            grpc_server = await proxy.listen(f"{host}:{config.grpc_port}")
            stack.push_async_callback(grpc_server.stop, _GRPC_GRACE_S)
        await _serve_http(apps, listeners)


def _create_apps(
    config: GatewayConfig, policy: AccessPolicy, upstreams: dict[str, Upstream]
) -> dict[int, ASGIApp]:
    """The HTTP app of each port."""
    triton = v2.TritonApi(
        HttpProxy(config.triton_http_socket, policy.drain),
        upstreams,
        MODEL_NAMES if config.model_names else (),
        config.internal_model,
    )
    metrics = HttpProxy(config.triton_metrics_socket, policy.drain)

    async def read_metrics(request: Request) -> Response:
        return metrics.forward(request)

    apps = {
        config.http_port: policy.guard(v2.create_app(triton.respond), v2.error_response),
        config.metrics_port: policy.guard(
            v2.create_app(read_metrics), v2.error_response, is_public=True
        ),
    }
    if config.openai_port:
        app = openai.create_app(upstreams, config.model_names)
        apps[config.openai_port] = policy.guard(app, openai.error_response)
    return apps


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise SetupError(f"Cannot listen on port {port}: {error.strerror}") from error


async def _serve_http(apps: dict[int, ASGIApp], listeners: list[socket.socket]) -> None:
    async def route_by_port(scope: Scope, receive: Receive, send: Send) -> None:
        await apps[scope["server"][1]](scope, receive, send)

    server = uvicorn.Server(
        uvicorn.Config(
            route_by_port,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            # Longer than clients and proxies keep a connection, so that they close it first.
            timeout_keep_alive=120,
        )
    )
    # When it is done, uvicorn raises the signal again, which must not end the process just yet.
    signal.signal(signal.SIGTERM, server.handle_exit)
    await server.serve(listeners)


if __name__ == "__main__":
    try:
        uvloop.run(serve(GatewayConfig.model_validate_json(sys.argv[1])))
    except JackstayError as error:
        sys.exit(f"error: {error}")
