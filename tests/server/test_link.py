"""The socket between the two models' processes."""

import asyncio
import os

import pytest

from jackstay.frontends.triton import link


@pytest.fixture(autouse=True)
def address(monkeypatch):
    name = f"\0jackstay-test-{os.getpid()}"
    monkeypatch.setattr(link, "_address", lambda: name)
    return name


def test_the_calls_of_a_relay_that_dies_are_cancelled(address):
    async def run():
        started, cancelled = asyncio.Queue(), asyncio.Queue()
        async with await link.listen(started.put_nowait, cancelled.put_nowait):
            reader, writer = await asyncio.open_unix_connection(address)
            link.Link(reader, writer).send(7, {"text_input": [[b"Hi"]]}, {})
            call = await started.get()
            assert call.tensors == {"text_input": [[b"Hi"]]}
            writer.close()
            assert await cancelled.get() is call

    asyncio.run(run())


def test_neither_end_talks_to_another_user(address, monkeypatch):
    async def run():
        async with await link.listen(print, print):
            reader, _writer = await asyncio.open_unix_connection(address)
            assert await asyncio.wait_for(reader.read(), 30) == b""
            with pytest.raises(PermissionError):
                await link.Link.connect()

    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    asyncio.run(run())
