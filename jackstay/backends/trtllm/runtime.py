"""The Runtime of the three TensorRT-LLM backends."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from jackstay.backends.trtllm.attention import read_attention_windows
from jackstay.backends.trtllm.driver import Driver, ExecutorRequest
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.requests import (
    continue_after,
    forbid_ending,
    make_request,
    make_scoring_request,
)
from jackstay.backends.trtllm.slots import FairSlots
from jackstay.backends.trtllm.watchdog import Watchdog
from jackstay.config import Deployment
from jackstay.core.runtime import Job, Update
from jackstay.errors import RequestError
from jackstay.guides.translation import GrammarEngine
from jackstay.models.tokenizer import Tokenizer


class TensorRTRuntime:
    takes_grammar_text = True

    def __init__(
        self,
        driver: Driver,
        deployment: Deployment,
        tokenizer: Tokenizer,
        grammar_end_ids: Sequence[int],
    ) -> None:
        """`grammar_end_ids` are the tokens that TensorRT-LLM allows once a grammar is complete."""
        self.max_seq_len = deployment.max_seq_len
        self.max_prompt_len = deployment.max_seq_len - 1
        self.num_logits = tokenizer.num_logits
        self.grammar_engines: tuple[GrammarEngine, ...] = (deployment.gpu.grammar_engine,)
        self._driver = driver
        self._slots = FairSlots(deployment.max_batch_size * deployment.pipeline_parallel)
        probe = ExecutorRequest(prompt=[0], max_tokens=1, end_token_ids=tokenizer.end_token_ids)
        self._watchdog = Watchdog(driver, probe, deployment.gpu.stall_timeout_s)
        self._end_token_ids = tokenizer.end_token_ids
        self._special_words = []
        if deployment.gpu.grammar_engine == "xgrammar":
            # It would let a special token pass for the text of its name.
            special_ids = sorted(set(tokenizer.special_token_ids.values()) - set(grammar_end_ids))
            self._special_words = [[id_] for id_ in special_ids if id_ < self.num_logits]

    async def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        self._driver.features.check(job)
        request = make_request(job, self.num_logits)
        async with self._slots.hold(job.request_id):
            prompt_logprobs = []
            if job.score_from is not None:
                (scores,) = [update async for update in self._run(make_scoring_request(job))]
                prompt_logprobs = scores.prompt_logprobs
            if not job.max_tokens:
                yield Update(finish_reason="length", prompt_logprobs=prompt_logprobs)
                return
            async with aclosing(self._decode(job, request)) as updates:
                async for update in updates:
                    update.prompt_logprobs, prompt_logprobs = prompt_logprobs, []
                    yield update

    def check_health(self) -> None:
        self._watchdog.check_health()

    def read_stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._watchdog.close()
        self._driver.close()

    def _decode(self, job: Job, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        if job.guide:
            # The request must end at whichever end token the grammar allows. If it went on, the
            # next mask would raise and fail the whole batch.
            ends = self._end_token_ids
            return self._run(replace(request, end_token_ids=ends, bad_words=self._special_words))
        if request.end_token_ids and (min_tokens := job.sampling.get("min_tokens")):
            return self._run_at_least(request, min_tokens)
        return self._run(request)

    async def _run(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        async with aclosing(self._watchdog.run(request)) as updates:
            async for update in updates:
                yield _without_end_token(update, request.end_token_ids)
                if update.finish_reason and request.beam_width == 1:
                    return

    async def _run_at_least(
        self, request: ExecutorRequest, min_tokens: int
    ) -> AsyncGenerator[Update, None]:
        """Two requests in a row: one that may not end, and one that goes on from its tokens."""
        goes_on = min_tokens < request.max_tokens
        if goes_on and len(request.prompt) + min_tokens > self.max_prompt_len:
            raise RequestError(
                f"On this engine the prompt and `min_tokens` must fit {self.max_prompt_len} tokens."
            )
        opening: list[int] = []
        async with aclosing(self._run(forbid_ending(request, min_tokens))) as updates:
            async for update in updates:
                opening += update.token_ids
                yield replace(update, finish_reason=None) if goes_on else update
        if goes_on:
            async with aclosing(self._run(continue_after(request, opening))) as updates:
                async for rest in updates:
                    yield replace(rest, num_cached_tokens=update.num_cached_tokens)


class TensorRTEngineRuntime(TensorRTRuntime):
    """An engine has limits of its own, and a beam search of its own."""

    def __init__(
        self, driver: Driver, deployment: Deployment, tokenizer: Tokenizer, engine: EngineConfig
    ) -> None:
        super().__init__(driver, deployment, tokenizer, tokenizer.end_token_ids)
        self.max_seq_len = min(self.max_seq_len, engine.max_seq_len)
        self.max_prompt_len = min(self.max_prompt_len, engine.max_prompt_len)
        self._max_beam_width = deployment.max_beam_width
        windows = read_attention_windows(deployment.checkpoint_dir, engine.max_seq_len)
        self._max_beam_len = min(windows or [engine.max_seq_len])

    async def search_beams(self, job: Job, beam_width: int, length_penalty: float) -> list[Update]:
        if beam_width > self._max_beam_width:
            raise RequestError(
                f"`beam_width` is {beam_width}, but this engine is served for at most "
                f"{self._max_beam_width}. Start the server with --max-beam-width {beam_width}."
            )
        # The KV cache cannot slide its window over several beams, and would fail the whole batch.
        if len(job.prompt) + job.max_tokens > self._max_beam_len:
            raise RequestError(
                "With `beam_width`, the prompt and `max_tokens` must fit the model's attention "
                f"window of {self._max_beam_len} tokens."
            )
        self._driver.features.check(job)
        # With `early_stopping` 0 the search ends by the same rule as in transformers.
        sampling = {"beam_width": beam_width, "length_penalty": length_penalty, "early_stopping": 0}
        request = replace(make_request(job, self.num_logits), sampling=sampling, stream=False)
        async with self._slots.hold(job.request_id):
            return [beam async for beam in self._run(request)]


def _without_end_token(update: Update, end_token_ids: Sequence[int]) -> Update:
    """An engine keeps a stop word in its output but not `end_id`; PyTorch may keep either."""
    if update.token_ids and update.token_ids[-1] in end_token_ids:
        update.token_ids.pop()
        update.finish_reason = "stop"
        if update.logprobs:
            update.end_logprob = update.logprobs.pop().logprob
    return update
