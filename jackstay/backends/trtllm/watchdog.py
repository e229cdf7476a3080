"""Tells a dead or stuck TensorRT-LLM from a busy or an idle one."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from jackstay.backends.trtllm.driver import Driver, ExecutorRequest
from jackstay.core.runtime import Update
from jackstay.errors import RequestError, ServerError

PROBE_INTERVAL_S = 2.0
MAX_FAILED_PROBES = 3
"""One failure proves nothing, since an error in any request of a batch fails them all."""
SLOWEST_STEP_S = 0.2
"""The time allowed for each token of a reply that is not streamed."""


class Watchdog:
    """Runs requests on a driver, and sends it `probe` whenever it has been silent."""

    def __init__(self, driver: Driver, probe: ExecutorRequest, stall_timeout_s: float) -> None:
        self._driver = driver
        self._probe = probe
        self._stall_timeout_s = stall_timeout_s
        self._last_heard = time.monotonic()
        self._silent_lengths: list[int] = []
        self._longest_abandoned = 0
        self._failure: str | None = None
        self._task: asyncio.Task[None] | None = None

    async def run(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        if self._task is None:
            self._last_heard = time.monotonic()
            self._task = asyncio.create_task(self._watch())
        silent_length = 0 if request.stream else request.max_tokens
        self._silent_lengths.append(silent_length)
        try:
            async with aclosing(self._driver.run(request)) as updates:
                async for update in updates:
                    self._last_heard, self._longest_abandoned = time.monotonic(), 0
                    yield update
        except asyncio.CancelledError:
            # The silence so far was this request's, so its allowance stays until a token comes.
            self._longest_abandoned = max(self._longest_abandoned, silent_length)
            raise
        except RequestError:
            raise
        except Exception as error:
            raise ServerError(f"TensorRT-LLM failed: {error}") from error
        finally:
            self._silent_lengths.remove(silent_length)

    def check_health(self) -> None:
        if not self._driver.is_alive():
            raise ServerError("TensorRT-LLM has stopped.")
        if self._failure:
            raise ServerError(self._failure)
        # A probe waits its turn, and a reply that is not streamed says nothing until its end.
        num_steps = max([self._longest_abandoned, *self._silent_lengths])
        allowed_s = self._stall_timeout_s + SLOWEST_STEP_S * num_steps
        silence_s = time.monotonic() - self._last_heard
        if self._task and silence_s > allowed_s + 2 * PROBE_INTERVAL_S:
            raise ServerError(f"TensorRT-LLM is stuck: it has sent no token for {silence_s:.0f} s.")

    def close(self) -> None:
        if self._task and not (loop := self._task.get_loop()).is_closed():
            loop.call_soon_threadsafe(self._task.cancel)

    async def _watch(self) -> None:
        num_failures = 0
        while True:
            await asyncio.sleep(PROBE_INTERVAL_S)
            try:
                if time.monotonic() - self._last_heard >= PROBE_INTERVAL_S:
                    async for _ in self.run(self._probe):
                        pass
                num_failures = 0
            except ServerError as error:
                num_failures += 1
                if num_failures == MAX_FAILED_PROBES:
                    self._failure = str(error)
                    return
