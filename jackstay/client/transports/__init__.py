"""Three ways to carry a `types.Request` to a server. The URL chooses one."""

from pathlib import Path

from jackstay.client.transports.base import RemoteTransport, Transport
from jackstay.client.transports.endpoint import Endpoint

__all__ = ["Endpoint", "RemoteTransport", "Transport", "open_transport"]


def open_transport(
    url: str | None = None,
    api_key: str | None = None,
    *,
    model: str | None = None,
    ca_file: str | Path | None = None,
) -> RemoteTransport:
    """Nothing connects until the first request, and only the library that is needed is imported.

    Args:
        url: `grpc://` or `grpcs://` is Triton's gRPC, `http://` or `https://` its HTTP, and a URL
            that ends in `/v1` an OpenAI-compatible server. Default: `JACKSTAY_URL`, or local gRPC.
        api_key: Default: the environment's. `""` sends none.
        model: Default: `tensorrt_llm_bls` on Triton, and elsewhere the one that the server lists.
        ca_file: Certificates to trust. Default: `SSL_CERT_FILE`, or the public authorities.
    """
    endpoint = Endpoint.resolve(url, api_key, ca_file)
    if endpoint.protocol == "grpc":
        from jackstay.client.transports.triton_grpc import TritonGrpc

        return TritonGrpc(endpoint, model)
    if endpoint.protocol == "http":
        from jackstay.client.transports.triton_http import TritonHttp

        return TritonHttp(endpoint, model)
    from jackstay.client.transports.openai import OpenAICompatible

    return OpenAICompatible(endpoint, model)
