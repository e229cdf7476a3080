"""The CPU engine on a thread of its own, behind the Runtime protocol."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from queue import SimpleQueue

from jackstay.backends.openvino.runner import Runner
from jackstay.config import Deployment
from jackstay.core.runtime import Job, Update
from jackstay.engine.decoding import Decoding
from jackstay.engine.engine import Engine, Event
from jackstay.engine.scheduler import StepLimits
from jackstay.engine.speculation import Drafter
from jackstay.errors import JackstayError, ServerError, SetupError
from jackstay.guides.translation import GrammarEngine
from jackstay.models.tokenizer import Tokenizer

MAX_STEP_TOKENS = 256
STUCK_AFTER_S = 120

logger = logging.getLogger(__name__)


def load(deployment: Deployment, tokenizer: Tokenizer) -> "CpuRuntime":
    if deployment.engine_dir is None:
        raise SetupError("The cpu backend needs an engine: run `jackstay build` first.")
    return CpuRuntime(Runner(deployment.engine_dir, deployment.cpu), deployment)


class CpuRuntime:
    grammar_engines: tuple[GrammarEngine, ...] = ("llguidance", "xgrammar")
    takes_grammar_text = False

    def __init__(self, runner: Runner, deployment: Deployment) -> None:
        self.num_logits = runner.num_logits
        self.max_seq_len = min(deployment.max_seq_len, runner.num_blocks * runner.block_size)
        self.max_prompt_len = self.max_seq_len - 1
        self._options = deployment.cpu
        limits = StepLimits(deployment.max_batch_size, MAX_STEP_TOKENS)
        drafter = None
        if deployment.cpu.drafts:
            drafter = Drafter(runner.measure_step_overhead(), remembers=deployment.prefix_cache)
        self._engine = Engine(runner, limits, deployment.prefix_cache, drafter)
        self._warm_up = runner.warm_up(MAX_STEP_TOKENS + 32)
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._inboxes: dict[Decoding, asyncio.Queue[Update | JackstayError]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._failure: ServerError | None = None
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="decode", daemon=True)
        self._thread.start()

    async def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        self._loop = asyncio.get_running_loop()
        self.check_health()
        decoding = Decoding(job, self.num_logits, self._options.jump_forward)
        inbox = self._inboxes[decoding] = asyncio.Queue()
        self._orders.put(partial(self._engine.add, decoding))
        is_over = False
        try:
            while not is_over:
                update = await inbox.get()
                if isinstance(update, JackstayError):
                    raise update
                is_over = update.finish_reason is not None
                yield update
        finally:
            del self._inboxes[decoding]
            if not is_over:
                self._orders.put(partial(self._engine.remove, decoding))

    def check_health(self) -> None:
        if self._failure:
            raise self._failure
        started = self._step_started
        if started and time.monotonic() - started > STUCK_AFTER_S:
            raise ServerError(f"The CPU runtime has been in one step for over {STUCK_AFTER_S} s.")

    def read_stats(self) -> dict[str, int]:
        scheduler = self._engine.scheduler
        return {
            "kv_blocks": scheduler.pool.num_blocks,
            "kv_blocks_available": scheduler.pool.num_available,
            "preemptions": scheduler.num_preemptions,
        }

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join(timeout=5)

    def _run(self) -> None:
        try:
            while self._obey_orders():
                self._step_started = time.monotonic()
                events = self._engine.step()
                self._step_started = None
                if events and self._loop:
                    self._loop.call_soon_threadsafe(self._deliver, events)
        except Exception as error:
            logger.exception("The CPU runtime failed")
            self._failure = ServerError(f"The CPU runtime failed: {error}")
            if self._loop:
                self._loop.call_soon_threadsafe(self._fail_all, self._failure)

    def _obey_orders(self) -> bool:
        """Warm up or wait until there is work. False means that the runtime was closed."""
        if self._engine.is_idle and self._orders.empty():
            for _ in self._warm_up:
                if not self._orders.empty():
                    break
        while self._engine.is_idle or not self._orders.empty():
            order = self._orders.get()
            if order is None:
                return False
            order()
        return True

    def _deliver(self, events: list[Event]) -> None:
        for decoding, event in events:
            if inbox := self._inboxes.get(decoding):
                inbox.put_nowait(event)

    def _fail_all(self, failure: ServerError) -> None:
        self._deliver([(decoding, failure) for decoding in self._inboxes])
