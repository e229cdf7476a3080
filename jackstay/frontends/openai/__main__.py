"""`python -m jackstay.frontends.openai`, as `jackstay serve` starts it."""

import sys

import cyclopts
import uvicorn

from jackstay.client.access import read_api_key
from jackstay.client.transports import open_transport
from jackstay.errors import JackstayError
from jackstay.frontends.openai.app import create_app


def serve(
    *,
    model: list[str],
    host: str = "127.0.0.1",
    port: int = 9000,
    triton_url: str = "grpc://127.0.0.1:8001",
) -> None:
    """Serve the OpenAI API in front of a jackstay Triton server.

    On SIGTERM it stops listening, finishes the requests in flight and exits.

    Args:
        model: The name to list. Repeat it for further names that requests may use.
        host: The address to listen on.
        port: The port to listen on.
        triton_url: Where Triton is. It need not be up yet.
    """
    api_key = read_api_key()
    uvicorn.run(
        create_app(open_transport(triton_url), model, api_key),
        host=host,
        port=port,
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        # Longer than clients and proxies keep a connection, so that they are the ones to close it.
        timeout_keep_alive=120,
    )


if __name__ == "__main__":
    try:
        cyclopts.run(serve)
    except JackstayError as error:
        sys.exit(f"error: {error}")
