"""What the gateway costs: the same requests to its ports, and to Triton's private sockets.

The runtime takes no time, so nothing hides the cost. The server has a key, which sends gRPC through
the gateway too. The client shares the machine, so it does the least it can.

    python -m benchmarks.gateway
"""

import asyncio
import json
import os
import re
import secrets
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial
from pathlib import Path

import cyclopts

from benchmarks.server_load import LocalServer, serve_repository
from benchmarks.shared_path import PROMPT, write_models
from jackstay.client.access import KEY_HEADER, bearer
from jackstay.client.transports.triton_grpc import encode_request
from jackstay.frontends.gateway.config import GatewayConfig
from jackstay.triton_wire import InferChannel
from jackstay.types import Request

KEY = secrets.token_hex(16)
MODEL = "tensorrt_llm_bls"
INPUTS = {"text_input": PROMPT, "max_tokens": 64}
NUM_STREAMED_RESPONSES = 128

Ask = Callable[[], Awaitable[int]]
"""Sends one request, and counts its responses."""
Connect = Callable[[], AbstractAsyncContextManager[Ask]]


@asynccontextmanager
async def connect_http(address: Path | int) -> AsyncIterator[Ask]:
    if isinstance(address, Path):
        reader, writer = await asyncio.open_unix_connection(address)
    else:
        reader, writer = await asyncio.open_connection("127.0.0.1", address)
    body = json.dumps(INPUTS)
    request = (
        f"POST /v2/models/{MODEL}/generate HTTP/1.1\r\nhost: localhost\r\n"
        f"{KEY_HEADER}: {bearer(KEY)}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    ).encode()

    async def ask() -> int:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(head)
        if length := re.search(rb"content-length: (\d+)", head.lower()):
            await reader.readexactly(int(length[1]))
        else:  # Triton sends chunks.
            await reader.readuntil(b"0\r\n\r\n")
        return 1

    with closing(writer):
        yield ask


@asynccontextmanager
async def connect_grpc(address: str, model: str, request: Request) -> AsyncIterator[Ask]:
    triton = InferChannel(address, [(KEY_HEADER, bearer(KEY))])
    message = encode_request(request, model)

    async def ask() -> int:
        errors = [response.error_message async for response in triton.infer(message)]
        if any(errors):
            raise RuntimeError(errors)
        return len(errors)

    async with triton.channel:
        yield ask


async def measure(
    server: LocalServer, connect: Connect, in_flight: int, seconds: float
) -> tuple[float, float]:
    """Responses a second, and the server's processor time for one."""

    async def keep_asking() -> int:
        num_responses = 0
        async with connect() as ask:
            while time.perf_counter() < start + seconds:
                num_responses += await ask()
        return num_responses

    start_cpu_s, start = server.read_cpu_s(), time.perf_counter()
    total = sum(await asyncio.gather(*(keep_asking() for _ in range(in_flight))))
    return total / (time.perf_counter() - start), (server.read_cpu_s() - start_cpu_s) / total


def make_paths(server: LocalServer) -> dict[str, Connect]:
    config = GatewayConfig.model_validate_json(server.gateway.cmdline()[-1])
    paths: dict[str, Connect] = {
        "HTTP request, Triton": partial(connect_http, config.triton_http_socket),
        "HTTP request, gateway": partial(connect_http, config.http_port),
    }
    echoes = Request(text_input="word", max_tokens=NUM_STREAMED_RESPONSES)
    calls = {"request": (MODEL, Request(**INPUTS)), "streamed response": ("do_nothing", echoes)}
    addresses = {"Triton": config.triton_grpc_address, "gateway": f"127.0.0.1:{config.grpc_port}"}
    for kind, call in calls.items():
        for name, address in addresses.items():
            paths[f"gRPC {kind}, {name}"] = partial(connect_grpc, address, *call)
    return paths


async def compare(server: LocalServer, in_flight: int, rounds: int, seconds: float) -> None:
    paths = make_paths(server)
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in paths}
    for name in list(paths) * rounds:
        lone_rate, _ = await measure(server, paths[name], 1, seconds / 2)
        samples[name].append(
            (1 / lone_rate, *await measure(server, paths[name], in_flight, seconds))
        )
    print(f"{'':34} {'alone':>10} {'per second':>12} {'server CPU':>12}")
    for name, rows in samples.items():
        alone_s, rate, cpu_s = map(statistics.median, zip(*rows, strict=True))
        print(f"{name:34} {alone_s * 1e3:7.2f} ms {rate:12.0f} {cpu_s * 1e3:9.2f} ms")
    print(f"The gateway holds {server.gateway.memory_full_info().pss / 2**20:.0f} MiB.")


def main(
    model: str = "smollm2-135m", in_flight: int = 32, rounds: int = 3, seconds: float = 2
) -> None:
    """Print each path's median time for a lone request, and its rate and cost under load."""
    os.environ["JACKSTAY_API_KEY"] = KEY
    with tempfile.TemporaryDirectory() as scratch:
        write_models(model, Path(scratch))
        with serve_repository(Path(scratch)) as server:
            asyncio.run(compare(server, in_flight, rounds, seconds))


if __name__ == "__main__":
    cyclopts.run(main)
