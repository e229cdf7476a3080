"""The socket over which `ensemble` hands its calls to the process of `tensorrt_llm_bls`.

A Triton ensemble cannot do this job: it passes a cancellation on only between steps, so a reply
whose client has left would run to its end. A BLS call cannot be cancelled either, and costs more.
"""

import asyncio
import marshal
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jackstay.frontends.triton.call import Call, Columns, Failure

_LENGTH = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("3i")


class Link:
    """Carries tuples of plain values. All that are sent in one turn of the loop share a write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Any user of the machine can connect to an abstract socket, and would bypass the API key.
        peer = writer.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
            writer.close()
            raise PermissionError("The other end of the link belongs to another user.")
        self._reader = reader
        self._writer = writer
        self._unsent: list[tuple[Any, ...]] = []

    @classmethod
    async def connect(cls) -> "Link":
        return cls(*await asyncio.open_unix_connection(_address()))

    def send(self, *message: Any) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(message)

    def flush(self) -> None:
        if self._unsent and not self._writer.is_closing():
            data = marshal.dumps(self._unsent)
            self._writer.write(_LENGTH.pack(len(data)) + data)
        self._unsent = []

    async def receive(self) -> AsyncIterator[list[tuple[Any, ...]]]:
        """Yield the messages of each write, until the other process is gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                yield marshal.loads(await self._reader.readexactly(length))
        self._writer.close()


class RelayedCall(Call):
    def __init__(self, link: Link, calls: dict[int, "RelayedCall"], key: int, *inputs: Any) -> None:
        super().__init__(*inputs)
        self._link = link
        self._calls = calls
        self._key = key
        calls[key] = self

    def respond(self, content: Columns | Failure, is_last: bool) -> None:
        if self._key in self._calls:
            self._link.send(self._key, content, is_last)
            if is_last:
                del self._calls[self._key]

    def is_cancelled(self) -> bool:
        """The relay polls Triton, and tells us."""
        return False


async def listen(start: Callable[[Call], None], cancel: Callable[[Call], None]) -> asyncio.Server:
    return await asyncio.start_unix_server(partial(_take_calls, start, cancel), _address())


async def _take_calls(
    start: Callable[[Call], None],
    cancel: Callable[[Call], None],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """A message is a call's key with its inputs, or the key alone to cancel it."""
    link = Link(reader, writer)
    calls: dict[int, RelayedCall] = {}
    async for messages in link.receive():
        for key, *inputs in messages:
            if inputs:
                start(RelayedCall(link, calls, key, *inputs))
            elif key in calls:
                cancel(calls[key])
    for call in list(calls.values()):
        cancel(call)


def _address() -> str:
    """Both models are children of one Triton. An abstract socket leaves no file behind."""
    pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
    return f"\0jackstay-{pid_namespace}-{os.getppid()}"
