"""The event loop on which all requests run, and the watch that it keeps over them."""

import asyncio
import threading
import traceback
from collections import OrderedDict
from itertools import islice

import triton_python_backend_utils as pb_utils

from jackstay.errors import JackstayError, ServerError
from jackstay.server.call import Call
from jackstay.server.inputs import read_request
from jackstay.server.metrics import Publisher
from jackstay.server.service import Service
from jackstay.wire import HEALTH_PROBE, Piece

_WATCH_INTERVAL_S = 0.1
# Triton must be asked about each call in turn, so with many in flight each is asked less often.
_MAX_POLLS_PER_WATCH = 32


class Dispatcher:
    def __init__(self, service: Service, publisher: Publisher) -> None:
        self._service = service
        self._publisher = publisher
        self._running: OrderedDict[Call, asyncio.Task[None]] = OrderedDict()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: _report(context))
        self._watch()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="jackstay-requests", daemon=True
        )
        self._thread.start()

    def submit(self, calls: list[Call]) -> None:
        """Returns at once. Safe from any thread."""
        self._loop.call_soon_threadsafe(self._start, calls)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._service.close()

    def _start(self, calls: list[Call]) -> None:
        for call in calls:
            if HEALTH_PROBE in call.parameters:
                self._answer_probe(call)
            else:
                self._running[call] = self._loop.create_task(self._serve(call))

    async def _serve(self, call: Call) -> None:
        try:
            await self._service.answer(read_request(call.tensors, call.parameters), call.send)
            self._service.metrics.replies += 1
        except JackstayError as error:
            self._fail(call, error)
        except Exception as error:
            _log_fault(error)
            self._fail(call, ServerError(f"The server failed with {error!r}."))
        finally:
            self._running.pop(call, None)

    def _answer_probe(self, call: Call) -> None:
        try:
            self._service.runtime.check_health()
        except ServerError as error:
            call.fail(error)
        else:
            call.send([Piece(finish_reason="stop")], is_last=True)

    def _fail(self, call: Call, error: JackstayError) -> None:
        self._service.metrics.errors[error.code] += 1
        call.fail(error)

    def _watch(self) -> None:
        self._loop.call_later(_WATCH_INTERVAL_S, self._watch)
        runtime = self._service.runtime
        try:
            runtime.check_health()
        except ServerError as error:
            while self._running:
                call, task = self._running.popitem()
                task.cancel()
                self._fail(call, error)
        for call in list(islice(self._running, _MAX_POLLS_PER_WATCH)):
            self._running.move_to_end(call)
            if call.is_cancelled():
                self._running.pop(call).cancel()
                self._service.metrics.cancellations += 1
                call.confirm_cancelled()
        self._publisher.publish(self._service.metrics, runtime.read_stats())


def _report(context: dict[str, object]) -> None:
    error = context.get("exception")
    # A compile that fails after its requests have left has nobody to tell.
    if isinstance(error, BaseException) and not isinstance(error, JackstayError):
        _log_fault(error)


def _log_fault(error: BaseException) -> None:
    """Log the stack but not the message, which may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    pb_utils.Logger.log_error(f"Unexpected {type(error).__name__}:\n{stack}")
