"""Runs each call as a task, and watches over the calls, the runtime and the metrics."""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Iterable

from jackstay.core.pipeline import Pipeline
from jackstay.errors import JackstayError, ServerError, UnavailableError
from jackstay.frontends.triton import link
from jackstay.frontends.triton.batches import answer_batch
from jackstay.frontends.triton.call import POLL_INTERVAL_S, Call, poll_cancelled
from jackstay.frontends.triton.drain import Drain
from jackstay.frontends.triton.inputs import read_requests
from jackstay.frontends.triton.loop import log_fault
from jackstay.frontends.triton.publisher import Publisher
from jackstay.types import HEALTH_PROBE, ONE_RESPONSE, TENANT, Output

_CUT_BY_DRAIN = (
    "The server is shutting down, and cut this request when the time to drain ran out. "
    "Send it again."
)


class Dispatcher:
    """Lives on the event loop."""

    def __init__(self, pipeline: Pipeline, publisher: Publisher) -> None:
        self.is_draining = False
        self._pipeline = pipeline
        self._publisher = publisher
        self._running: OrderedDict[Call, asyncio.Task[None]] = OrderedDict()
        self._drain = Drain.from_environment()

    async def open(self) -> None:
        self._listener = await link.listen(self._start, self._cancel)
        self._watch()

    async def close(self) -> None:
        """Triton does not know of relayed calls, and may unload the model while they run."""
        self.is_draining = True
        while self._running:
            await asyncio.sleep(POLL_INTERVAL_S)
        await asyncio.sleep(POLL_INTERVAL_S)  # Lets the last responses leave.
        self._listener.close()

    def start_all(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._start(call)

    def _start(self, call: Call) -> None:
        if self.is_draining and not call.parameters.get(HEALTH_PROBE):
            self._fail(call, UnavailableError("The server is shutting down."))
        else:
            self._running[call] = asyncio.create_task(self._serve(call))

    async def _serve(self, call: Call) -> None:
        try:
            if call.parameters.get(HEALTH_PROBE):
                self._answer_probe(call)
            else:
                await self._answer(call)
        except JackstayError as error:
            self._fail(call, error)
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            # A call that is no longer running was cancelled here, and has had its response.
            if call in self._running:
                log_fault(error)
                self._fail(call, ServerError(f"The server failed with {error!r}."))
        finally:
            self._running.pop(call, None)

    async def _answer(self, call: Call) -> None:
        rows = read_requests(call.tensors, call.parameters)
        tenant, is_joined = str(call.parameters.get(TENANT, "")), ONE_RESPONSE in call.parameters
        await answer_batch(self._pipeline, rows, call.send, tenant, is_joined)
        self._pipeline.metrics.replies += 1

    def _answer_probe(self, call: Call) -> None:
        if error := self._pipeline.find_failure():
            call.fail(error)
        else:
            runtime = self._pipeline.runtime
            limits = {"max_seq_len": runtime.max_seq_len, "max_prompt_len": runtime.max_prompt_len}
            call.send([Output(json.dumps(limits), finish_reason="stop")], is_last=True)

    def _fail_all(self, error: JackstayError) -> None:
        while self._running:
            call, task = self._running.popitem()
            task.cancel()
            self._fail(call, error)

    def _fail(self, call: Call, error: JackstayError) -> None:
        self._pipeline.metrics.errors[error.code] += 1
        call.fail(error)

    def _cancel(self, call: Call) -> None:
        if task := self._running.pop(call, None):
            task.cancel()
            self._pipeline.metrics.cancellations += 1
            call.confirm_cancelled()

    def _watch(self) -> None:
        asyncio.get_running_loop().call_later(POLL_INTERVAL_S, self._watch)
        if self._drain and self._drain.has_begun:
            self.is_draining = True
            if self._drain.has_expired:
                self._fail_all(UnavailableError(_CUT_BY_DRAIN))
        if error := self._pipeline.find_failure():
            self._fail_all(error)
        for call in poll_cancelled(self._running):
            self._cancel(call)
        self._publisher.publish(self._pipeline.metrics, self._pipeline.runtime.read_stats())
