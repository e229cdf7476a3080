"""The Runtime of the three TensorRT-LLM backends."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Self

from jackstay.backends.trtllm.driver import Driver, Order
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.orders import continue_after, forbid_ending, make_order
from jackstay.backends.trtllm.watchdog import Watchdog
from jackstay.config import Deployment
from jackstay.core.runtime import Job, Update
from jackstay.errors import RequestError
from jackstay.guides.translation import GrammarEngine
from jackstay.models.tokenizer import Tokenizer


class TensorRTRuntime:
    takes_grammar_text = True

    def __init__(self, driver: Driver, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self.max_seq_len = deployment.max_seq_len
        self.max_prompt_len = deployment.max_seq_len - 1
        self.num_logits = tokenizer.num_logits
        self.grammar_engines: tuple[GrammarEngine, ...] = (deployment.gpu.grammar_engine,)
        self._driver = driver
        probe = Order(prompt=[0], max_tokens=1, end_token_ids=tokenizer.end_token_ids)
        self._watchdog = Watchdog(driver, probe, deployment.gpu.stall_timeout_s)
        self._end_token_ids = tokenizer.end_token_ids
        self._special_words = _find_special_words(deployment, tokenizer)

    def within(self, engine: EngineConfig) -> Self:
        self.max_seq_len = min(self.max_seq_len, engine.max_seq_len)
        self.max_prompt_len = min(self.max_prompt_len, engine.max_prompt_len)
        return self

    def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        order = make_order(job, self.num_logits)
        if job.guide:
            # Whichever end token the grammar stops at, the request must end with it: a request
            # that outlives its grammar fails the whole batch. `min_tokens` yields to the guide.
            ends = self._end_token_ids
            return self._run(replace(order, end_token_ids=ends, bad_words=self._special_words))
        if order.end_token_ids and (min_tokens := job.sampling.get("min_tokens")):
            return self._run_at_least(order, min_tokens)
        return self._run(order)

    def check_health(self) -> None:
        self._watchdog.check_health()

    def read_stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._watchdog.close()
        self._driver.close()

    async def _run(self, order: Order) -> AsyncGenerator[Update, None]:
        async with aclosing(self._watchdog.run(order)) as updates:
            async for update in updates:
                yield _without_end_token(update, order.end_token_ids)
                if update.finish_reason:
                    return

    async def _run_at_least(self, order: Order, min_tokens: int) -> AsyncGenerator[Update, None]:
        """Two orders in a row. The second finds the first's tokens in the KV cache."""
        goes_on = min_tokens < order.max_tokens
        if goes_on and len(order.prompt) + min_tokens > self.max_prompt_len:
            raise RequestError(
                f"On this engine the prompt and `min_tokens` must fit {self.max_prompt_len} tokens."
            )
        opening: list[int] = []
        async with aclosing(self._run(forbid_ending(order, min_tokens))) as updates:
            async for update in updates:
                opening += update.token_ids
                yield replace(update, finish_reason=None) if goes_on else update
        if goes_on:
            async with aclosing(self._run(continue_after(order, opening))) as updates:
                async for rest in updates:
                    yield replace(rest, num_cached_tokens=update.num_cached_tokens)


def _find_special_words(deployment: Deployment, tokenizer: Tokenizer) -> list[list[int]]:
    """The special tokens that xgrammar would take for the text of their names, as bad words."""
    if deployment.gpu.grammar_engine != "xgrammar":
        return []
    # `LLM` gives its grammars the tokenizer's own end token and no other.
    stop_ids = tokenizer.end_token_ids[: 1 if deployment.backend == "pytorch" else None]
    special_ids = sorted(set(tokenizer.special_token_ids.values()) - set(stop_ids))
    return [[id_] for id_ in special_ids if id_ < tokenizer.num_logits]


def _without_end_token(update: Update, end_token_ids: Sequence[int]) -> Update:
    """An engine keeps a stop word in its output but not `end_id`; PyTorch keeps either."""
    if update.token_ids and update.token_ids[-1] in end_token_ids:
        update.token_ids.pop()
        update.finish_reason = "stop"
    return update
