"""Requests whose checks take for ever, on a real server. The timing is in benchmarks/."""

import asyncio

import pytest

from benchmarks.hostile_guides import leave
from benchmarks.hostile_requests import COSTLY_CHECKS, TINY
from benchmarks.server_load import read_text
from jackstay.client.transports import open_transport
from tests.server.front_door import wait_for_metrics


async def ask_beside_costly_checks(transport):
    calls = [asyncio.create_task(read_text(transport, each)) for each in COSTLY_CHECKS.values()]
    for _ in range(3):
        assert await read_text(transport, TINY) in ("yes", "no")
    first, *others = await leave(calls)
    assert first == "still running"
    assert set(others) <= {"still running", "answered", "check_failed"}


@pytest.mark.parametrize("interface", ["grpc_url", "http_url", "openai_url"])
def test_one_request_does_not_end_the_server(server, interface):
    async def run():
        async with open_transport(getattr(server, interface)) as transport:
            await ask_beside_costly_checks(transport)

    asyncio.run(run())
    wait_for_metrics(server, queue_depth=0)
    assert server.process.poll() is None
