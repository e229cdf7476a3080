"""The model that Triton loads as `ensemble`: it relays each call to `tensorrt_llm_bls`."""

import asyncio
import itertools
from collections import OrderedDict

import triton_python_backend_utils as pb_utils

from jackstay.errors import JackstayError, ServerError, UnavailableError
from jackstay.frontends.triton.call import POLL_INTERVAL_S, Call, poll_cancelled
from jackstay.frontends.triton.link import Link
from jackstay.frontends.triton.loop import LoopThread
from jackstay.frontends.triton.model_config import add_missing_tensors
from jackstay.frontends.triton.shared_memory import make_shared_memory_private
from jackstay.frontends.triton.triton_call import TritonCall


class TritonPythonModel:
    auto_complete_config = staticmethod(add_missing_tensors)

    def initialize(self, args: dict[str, str]) -> None:
        make_shared_memory_private()
        self._thread = LoopThread()
        self._relay = Relay(self._thread.loop)

    def execute(self, requests: list["pb_utils.InferenceRequest"]) -> None:
        self._thread.hand_over(self._relay.start, [TritonCall(request) for request in requests])

    def finalize(self) -> None:
        self._thread.close()


class Relay:
    """Connects when it is needed, since Triton loads the two models in either order."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._new_keys = itertools.count()
        self._calls: dict[int, Call] = {}
        self._keys: OrderedDict[Call, int] = OrderedDict()
        self._link: Link | None = None
        self._session: asyncio.Task[None] | None = None

    def start(self, calls: list[Call]) -> None:
        for call in calls:
            key = self._keys[call] = next(self._new_keys)
            self._calls[key] = call
            if self._link:
                self._link.send(key, call.tensors, call.parameters)
        if self._session is None:
            self._session = self._loop.create_task(self._run_session())

    async def _run_session(self) -> None:
        error: JackstayError = ServerError("The runtime's process died.")
        try:
            self._link = await Link.connect()
            await self._relay_responses(self._link)
        except OSError as cause:
            error = UnavailableError(f"The model tensorrt_llm_bls is not running: {cause}")
        finally:
            for call in self._keys:
                call.fail(error)
            self._keys.clear()
            self._calls.clear()
            self._link = self._session = None

    async def _relay_responses(self, link: Link) -> None:
        for key, call in self._calls.items():
            link.send(key, call.tensors, call.parameters)
        watch = self._loop.create_task(self._relay_cancellations(link))
        try:
            async for messages in link.receive():
                for key, content, is_last in messages:
                    self._calls[key].respond(content, is_last)
                    if is_last:
                        del self._keys[self._calls.pop(key)]
        finally:
            watch.cancel()

    async def _relay_cancellations(self, link: Link) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            for call in poll_cancelled(self._keys):
                link.send(self._keys[call])
