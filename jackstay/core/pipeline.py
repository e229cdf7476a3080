"""A request's whole path: validate, tokenize, compile, generate, detokenize, check.

All of it runs on one event loop and under one deadline, whatever the front end and the backend.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace

from jackstay.config import Limits
from jackstay.core.admission import Queue
from jackstay.core.attempt import Attempt, Emit
from jackstay.core.beams import answer_with_beams
from jackstay.core.guiding import Guiding, read_guide
from jackstay.core.metrics import Metrics
from jackstay.core.outbox import Outbox, Send
from jackstay.core.preparation import PreparedRequest, Preparer
from jackstay.core.runtime import Runtime
from jackstay.core.scoring import score_option, score_prompt
from jackstay.core.sequence import Sequence, Services
from jackstay.core.tasks import run_together
from jackstay.core.thinking import think
from jackstay.core.tool_turn import ToolTurn
from jackstay.core.validation import validate
from jackstay.errors import DeadlineError, ServerError, UnavailableError
from jackstay.guides import Compiler, Guide
from jackstay.guides.compiled import CompiledGuide
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import FinishReason, Output, Request

_OPTIONS_AT_ONCE = 16


class Pipeline:
    def __init__(self, tokenizer: Tokenizer, runtime: Runtime, limits: Limits) -> None:
        self.runtime = runtime
        self.metrics = Metrics()
        self._limits = limits
        self._queue = Queue(limits.max_queue_size, self.metrics)
        compiler = Compiler(
            tokenizer,
            engines=runtime.grammar_engines,
            num_logits=runtime.num_logits,
            as_text=runtime.takes_grammar_text,
        )
        self._guiding = Guiding(compiler, self.metrics)
        self._preparer = Preparer(tokenizer, runtime, limits)
        self._services = Services(tokenizer, runtime, self._guiding, self.metrics, limits)

    async def answer(self, request: Request, send: Send, tenant: str = "") -> None:
        """Send the reply, or raise `JackstayError`. Cancelling this frees the request's slots.

        `tenant` tells the holders of different API keys apart, who share nothing.
        """
        start_time = time.monotonic()
        validate(request)
        if failure := self.find_failure():
            raise UnavailableError(str(failure))
        timeout_s = min(request.timeout_s or float("inf"), self._limits.request_timeout_s)
        try:
            with self._queue.admit(request, tenant) as ticket:
                async with asyncio.timeout(timeout_s):
                    if request.tokenize_only:
                        async with ticket.tokenizing:
                            text = await asyncio.to_thread(self._preparer.describe_prompt, request)
                        return send([Output(text, finish_reason="stop")], True)
                    guide = read_guide(request)
                    prepared = await self._preparer.tokenize(request, guide, ticket)
                    prepared = await self._compile(prepared, guide)
                    await self._reply(prepared, send, start_time)
        except TimeoutError:
            raise DeadlineError(f"The request passed its deadline of {timeout_s:g} s.") from None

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

    async def _compile(self, prepared: PreparedRequest, guide: Guide | None) -> PreparedRequest:
        """This follows tokenizing, as the masks depend on how the prompt ends."""
        request, share = prepared.request, prepared.share
        if prepared.toolbox:
            await self._guiding.screen(prepared.toolbox.name_guides(), share)
        if guide is None:
            return prepared
        compiled = await self._guiding.compile_answer(request, guide, share, prepared.seam)
        return replace(prepared, guide=compiled)

    async def _reply(self, prepared: PreparedRequest, send: Send, start_time: float) -> None:
        request = prepared.request
        outputs = [
            Output(prepared.echo, sequence_index=index, num_input_tokens=len(prepared.prompt))
            for index in range(request.num_sequences)
        ]
        # Beams are known only at the end, and NVIDIA's clients expect them in one response.
        is_streamed = bool(request.stream) and not request.searches_beams
        with Outbox(send, outputs, is_streamed, self.metrics) as outbox:
            sequences = [
                Sequence(self._services, prepared, output, outbox.notify, start_time)
                for output in outputs
            ]
            if request.return_prompt_log_probs:
                outputs[0].prompt_logprobs = await score_prompt(sequences[0])
            if request.searches_beams:
                await answer_with_beams(sequences)
            elif request.score_options:
                waiting, num_at_once = iter(sequences), min(len(sequences), _OPTIONS_AT_ONCE)
                await run_together([_score_each(waiting) for _ in range(num_at_once)])
            else:
                await run_together([_write_sequence(sequence) for sequence in sequences])
            outbox.finish()


async def _write_sequence(sequence: Sequence) -> None:
    prepared = sequence.prepared
    if prepared.thinking:
        await think(sequence, prepared.thinking)
    if prepared.toolbox:
        sequence.finish(await ToolTurn(sequence, prepared.toolbox, _write).run())
    else:
        sequence.finish(await _write(sequence, prepared.guide, sequence.emit))


async def _write(sequence: Sequence, guide: CompiledGuide | None, emit: Emit) -> FinishReason:
    """Extend the sequence by free text, or by a text that satisfies `guide`."""
    attempt = Attempt(sequence, guide, emit)
    while True:
        updates = attempt.generate()
        await attempt.detokenize(updates)
        if await attempt.check():
            return await attempt.accept()
        attempt = await attempt.retry()


async def _score_each(waiting: Iterator[Sequence]) -> None:
    for sequence in waiting:
        await score_option(sequence)
