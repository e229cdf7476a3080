"""The request's path, with no Triton in it: admit, plan, generate, send."""

import asyncio
import time
from collections.abc import Coroutine

from jackstay.config import Limits
from jackstay.core.guiding import Guiding
from jackstay.core.metrics import Metrics
from jackstay.core.outbox import Outbox, Send
from jackstay.core.runtime import Runtime
from jackstay.core.sequence import Sequence, Shared
from jackstay.core.validation import Planner
from jackstay.errors import DeadlineError, RequestError, ServerError, UnavailableError
from jackstay.guides import Compiler
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Output, Request


class Service:
    def __init__(self, tokenizer: Tokenizer, runtime: Runtime, limits: Limits) -> None:
        self.runtime = runtime
        self.metrics = Metrics()
        self._limits = limits
        compiler = Compiler(
            tokenizer,
            engines=runtime.grammar_engines,
            num_logits=runtime.num_logits,
            as_text=runtime.takes_grammar_text,
        )
        self._guiding = Guiding(compiler, self.metrics)
        self._planner = Planner(tokenizer, runtime, self._guiding, limits)
        self._shared = Shared(tokenizer, runtime, self._guiding, self.metrics, limits)

    async def answer(self, request: Request, send: Send, tenant: str = "") -> None:
        """Send the reply, or raise `JackstayError`. Cancelling this frees the request's slots.

        `tenant` tells the holders of different API keys apart, who share nothing.
        """
        num_sequences = request.num_return_sequences or 1
        self._admit(num_sequences)
        timeout_s = min(request.timeout_s or float("inf"), self._limits.request_timeout_s)
        self.metrics.queue_depth += num_sequences
        try:
            async with asyncio.timeout(timeout_s):
                await self._answer(request, num_sequences, send)
        except TimeoutError:
            raise DeadlineError(f"The request passed its deadline of {timeout_s:g} s.") from None
        finally:
            self.metrics.queue_depth -= num_sequences

    def find_failure(self) -> ServerError | None:
        """Why the runtime is dead or stuck, if it is. Safe from any thread."""
        try:
            self.runtime.check_health()
        except ServerError as error:
            # A runtime may raise the same exception each time, whose traceback would only grow.
            return error.with_traceback(None)
        return None

    def close(self) -> None:
        self._guiding.close()
        self.runtime.close()

    def _admit(self, num_sequences: int) -> None:
        capacity = self._limits.max_queue_size
        if num_sequences > capacity:
            raise RequestError(f"`num_return_sequences` must be at most {capacity} here.")
        if self.metrics.queue_depth + num_sequences > capacity:
            raise UnavailableError(f"The queue is full ({capacity} sequences). Try again shortly.")
        if failure := self.find_failure():
            raise UnavailableError(str(failure))

    async def _answer(self, request: Request, num_sequences: int, send: Send) -> None:
        start_time = time.monotonic()
        plan = await self._planner.plan(request)
        echo = request.text_input if request.exclude_input_in_output is False else None
        pieces = [
            Output(text_output=echo or "", sequence_index=index, num_input_tokens=len(plan.prompt))
            for index in range(num_sequences)
        ]
        outbox = Outbox(send, pieces, bool(request.stream), self.metrics)
        runs = [Sequence(self._shared, plan, p, outbox.wake, start_time).run() for p in pieces]
        try:
            await (runs[0] if num_sequences == 1 else _run_together(runs))
            outbox.finish()
        finally:
            outbox.close()


async def _run_together(runs: list[Coroutine[None, None, None]]) -> None:
    """The first failure cancels the others, and is the request's."""
    try:
        async with asyncio.TaskGroup() as group:
            for run in runs:
                group.create_task(run)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
