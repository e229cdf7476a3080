"""The engine on a thread of its own, behind the `Runtime` protocol."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from jackstay.config import Deployment
from jackstay.core.runtime import Job, Update
from jackstay.engine.decoding import Decoding
from jackstay.engine.engine import Engine, Event
from jackstay.engine.runner import Runner, measure_step_overhead
from jackstay.engine.speculation import Drafter
from jackstay.errors import JackstayError, ServerError
from jackstay.guides.translation import GrammarEngine

STUCK_AFTER_S = 120

logger = logging.getLogger(__name__)

_Inbox = asyncio.Queue[Update | JackstayError]


class _Caller(NamedTuple):
    loop: asyncio.AbstractEventLoop
    inbox: _Inbox


class EngineRuntime:
    """Jobs may come from any event loop, and a loop may close while its jobs run."""

    grammar_engines: tuple[GrammarEngine, ...] = ("llguidance", "xgrammar")
    takes_grammar_text = False

    def __init__(self, runner: Runner, deployment: Deployment) -> None:
        self.num_logits = runner.num_logits
        self.max_seq_len = min(deployment.max_seq_len, runner.num_blocks * runner.block_size)
        self.max_prompt_len = self.max_seq_len - 1
        self._jump_forward = deployment.cpu.jump_forward
        drafter = None
        if deployment.cpu.drafts:
            drafter = Drafter(measure_step_overhead(runner), learns_ngrams=deployment.prefix_cache)
        self._engine = Engine(runner, deployment.max_batch_size, deployment.prefix_cache, drafter)
        self._warm_up = runner.warm_up()
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._callers: dict[Decoding, _Caller] = {}
        self._failure: str | None = None
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="decode", daemon=True)
        self._thread.start()

    async def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        decoding = Decoding(job, self.num_logits, self._jump_forward)
        inbox = _Inbox()
        # Registered before the health check, so that a failure right after it still reaches us.
        self._callers[decoding] = _Caller(asyncio.get_running_loop(), inbox)
        is_over = False
        try:
            self.check_health()
            self._commands.put(partial(self._engine.add, decoding))
            while not is_over:
                update = await inbox.get()
                if isinstance(update, JackstayError):
                    raise update
                is_over = update.finish_reason is not None
                yield update
        finally:
            self._callers.pop(decoding, None)
            if not (is_over or self._failure):
                self._commands.put(partial(self._engine.remove, decoding))

    def check_health(self) -> None:
        if self._failure:
            raise ServerError(self._failure)
        started = self._step_started
        if started and time.monotonic() - started > STUCK_AFTER_S:
            raise ServerError(f"The runtime has been in one step for over {STUCK_AFTER_S} s.")

    def read_stats(self) -> dict[str, int]:
        return {
            "kv_blocks": self._engine.pool.num_blocks,
            "kv_blocks_available": self._engine.pool.num_available,
            "preemptions": self._engine.admission.num_preemptions,
        }

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join(timeout=5)

    def _run(self) -> None:
        try:
            while self._run_commands():
                self._step_started = time.monotonic()
                events = self._engine.step()
                self._step_started = None
                for decoding in self._deliver(events):
                    self._engine.remove(decoding)
            self._failure = "The runtime was closed."
        except BaseException as error:
            logger.exception("The runtime failed")
            self._failure = f"The runtime failed: {error}"
        self._deliver([(decoding, ServerError(self._failure)) for decoding in self._callers.copy()])

    def _run_commands(self) -> bool:
        """Warm up or wait until there is work. False means that the runtime was closed."""
        if self._engine.is_idle and self._commands.empty():
            for _ in self._warm_up:
                if not self._commands.empty():
                    break
        while self._engine.is_idle or not self._commands.empty():
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _deliver(self, events: list[Event]) -> list[Decoding]:
        """Wake each event loop once. Returns the jobs whose loop has closed."""
        by_loop = defaultdict(list)
        for decoding, event in events:
            if caller := self._callers.get(decoding):
                by_loop[caller.loop].append((caller.inbox, event))
        abandoned = []
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_fill_inboxes, deliveries)
            except RuntimeError:
                abandoned += [job for job, c in self._callers.copy().items() if c.loop is loop]
        for decoding in abandoned:
            self._callers.pop(decoding, None)
        return abandoned


def _fill_inboxes(deliveries: list[tuple[_Inbox, Update | JackstayError]]) -> None:
    for inbox, event in deliveries:
        inbox.put_nowait(event)
