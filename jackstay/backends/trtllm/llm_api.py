"""The `pytorch` backend: TensorRT-LLM's `LLM` on the checkpoint, with no engine."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm.llmapi import LLM, GuidedDecodingParams, SamplingParams
from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict

from jackstay.backends.trtllm.checks import refuse_pytorch_stages
from jackstay.backends.trtllm.driver import ExecutorRequest
from jackstay.backends.trtllm.llm_options import LlmSetup
from jackstay.backends.trtllm.releases import find_release
from jackstay.backends.trtllm.runtime import TensorRTRuntime
from jackstay.backends.trtllm.slots import FairSlots
from jackstay.config import Deployment
from jackstay.core.runtime import TokenLogprob, Update
from jackstay.errors import RequestError, ServerError
from jackstay.models.tokenizer import Tokenizer

MAX_LOGITS = 2**27
"""The most that a request may have returned, 512 MiB. They take GPU memory beside the KV cache."""

_NO_END_ID = -1


def load(deployment: Deployment, tokenizer: Tokenizer) -> TensorRTRuntime:
    """One process calls this, whatever the number of GPUs: `LLM` starts its own workers."""
    refuse_pytorch_stages(deployment.pipeline_parallel)
    setup = LlmSetup.choose(deployment.gpu, find_release(tensorrt_llm.__version__, deployment.gpu))
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    driver = LlmDriver(LLM(**_make_arguments(deployment, setup)), setup, tokenizer)
    # `LLM` gives its grammars the tokenizer's own end token and no other.
    return TensorRTRuntime(driver, deployment, tokenizer, tokenizer.end_token_ids[:1])


def _make_arguments(deployment: Deployment, setup: LlmSetup) -> dict[str, Any]:
    arguments = {
        "model": str(deployment.checkpoint_dir),
        "trust_remote_code": deployment.trust_remote_code,
        "tensor_parallel_size": deployment.tensor_parallel,
        "max_batch_size": deployment.max_batch_size,
        "max_seq_len": deployment.max_seq_len,
        "enable_chunked_prefill": True,
        # Without this, guides are dropped in silence.
        "guided_decoding_backend": deployment.gpu.grammar_engine,
        "kv_cache_config": {
            **setup.options.get("kv_cache_config", {}),
            "enable_block_reuse": deployment.prefix_cache,
            # Part of a block would let a client find another's prompt token by token.
            "enable_partial_reuse": False,
            "free_gpu_memory_fraction": deployment.gpu.kv_cache_fraction,
        },
    }
    if deployment.max_num_tokens:
        arguments["max_num_tokens"] = deployment.max_num_tokens
    if setup.uses_cpp_sampler:
        arguments["sampler_type"] = "TRTLLMSampler"
    # trtllm-serve's own step from nested mappings to config objects.
    return update_llm_args_with_extra_dict({}, setup.options | arguments)


class LlmDriver:
    def __init__(self, llm: Any, setup: LlmSetup, tokenizer: Tokenizer) -> None:
        self.features = setup.features
        self._llm = llm
        self._sampler_ranks_tokens = not setup.uses_cpp_sampler
        self._end_id = tokenizer.end_token_ids[0]
        self._vocab_size = tokenizer.num_logits
        self._decode = tokenizer.hf.decode
        # Two at a time bound the memory of logits, and no request can hold both.
        self._logits_slots = FairSlots(2)

    def run(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        if request.score_from is not None:
            return self._score_prompt(request, request.score_from)
        num_known = 1 if request.sampling.get("top_k") == 1 else 0  # Greedy picks the top token.
        if (request.num_top_logprobs or 0) > num_known and not self._sampler_ranks_tokens:
            return self._generate_and_rank(request)
        return self._generate(request)

    def is_alive(self) -> bool:
        """The method behind trtllm-serve's /health."""
        return self._llm._check_health()

    def close(self) -> None:
        self._llm.shutdown()

    async def _generate(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        num_top, num_sent = request.num_top_logprobs or 0, 0
        # In 1.2, 0 turns them off.
        logprobs = max(num_top, 1) if request.wants_logprobs else None
        async with aclosing(self._submit(request, logprobs=logprobs)) as results:
            async for result in results:
                update = _to_update(result, num_sent)
                if request.wants_logprobs:
                    ranks = zip(
                        update.token_ids, result.outputs[0].logprobs[num_sent:], strict=True
                    )
                    update.logprobs = [_read_logprob(id_, top, num_top) for id_, top in ranks]
                num_sent += len(update.token_ids)
                yield update

    async def _generate_and_rank(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        """Top log-probabilities from the logits of a whole reply, where the sampler gives none."""
        self._check_logits_fit(request.max_tokens, "With `top_logprobs`, `max_tokens`")
        async with self._logits_slots.hold(request.request_id):
            result = await self._complete(request, return_generation_logits=True)
            update, logits = _to_update(result), result.outputs[0].generation_logits
            update.logprobs = await self._rank(logits, update.token_ids, request)
        yield update

    async def _score_prompt(
        self, request: ExecutorRequest, start: int
    ) -> AsyncGenerator[Update, None]:
        """From the prompt's logits, since 1.2's `prompt_logprobs` holds only the top tokens."""
        self._check_logits_fit(len(request.prompt), "A text that is scored")
        async with self._logits_slots.hold(request.request_id):
            result = await self._complete(request, return_context_logits=True)
            logits = result.context_logits[start - 1 :]
            logprobs = await self._rank(logits, request.prompt[start:], request)
        yield Update(finish_reason="length", prompt_logprobs=logprobs)

    def _check_logits_fit(self, num_tokens: int, subject: str) -> None:
        if num_tokens > (most := MAX_LOGITS // self._vocab_size):
            raise RequestError(f"{subject} may be at most {most} tokens on the pytorch backend.")

    async def _rank(
        self, logits: Any, token_ids: list[int], request: ExecutorRequest
    ) -> list[TokenLogprob]:
        rows = logits[: len(token_ids), : self._vocab_size]
        return await asyncio.to_thread(_rank_rows, rows, token_ids, request.num_top_logprobs or 0)

    async def _complete(self, request: ExecutorRequest, **outputs: Any) -> Any:
        results = self._submit(replace(request, stream=False), **outputs)
        return [result async for result in results][-1]

    async def _submit(self, request: ExecutorRequest, **outputs: Any) -> AsyncGenerator[Any, None]:
        """Yields the same `RequestOutput` each time that it has grown."""
        result = self._llm.generate_async(
            request.prompt,
            self._to_params(request, outputs),
            streaming=request.stream,
            cache_salt=f"{request.cache_salt:016x}",
        )
        try:
            async for _ in result:
                reason = result.outputs[0].finish_reason
                if result.finished and reason not in ("stop", "length"):
                    raise ServerError(f"the request broke off ({reason})")
                yield result
        finally:
            if not result.finished:
                result.abort()

    def _to_params(self, request: ExecutorRequest, outputs: dict[str, Any]) -> Any:
        # Given no `end_id`, `LLM` would overwrite our bad words and add stop tokens of its own.
        # `ignore_eos` turns the stop tokens off too, so a request that ends only at them has -1.
        end_id = request.end_id
        if end_id is None:
            end_id = _NO_END_ID if request.stop_words else self._end_id
        bias = request.make_embedding_bias(self._vocab_size) if request.logit_bias else None
        grammar = request.grammar
        params = SamplingParams(
            max_tokens=request.max_tokens,
            end_id=end_id,
            pad_id=self._end_id,
            ignore_eos=not request.end_token_ids,
            stop_token_ids=[token_id for (token_id,) in request.stop_words] or None,
            include_stop_str_in_output=True,
            bad_token_ids=[word[0] for word in request.bad_words if len(word) == 1] or None,
            embedding_bias=None if bias is None else torch.from_numpy(bias),
            guided_decoding=None if grammar is None else GuidedDecodingParams(grammar=grammar),
            detokenize=False,
            **request.sampling,
            **outputs,
        )
        # Longer words are taken only as text, and that is not tokenized once there is an `end_id`.
        if longer := [word for word in request.bad_words if len(word) > 1]:
            params.bad, params._bad_word_ids = [self._decode(word) for word in longer], longer
        return params


def _to_update(result: Any, num_sent: int = 0) -> Update:
    output = result.outputs[0]
    finish_reason = output.finish_reason if result.finished else None
    return Update(output.token_ids[num_sent:], finish_reason, result.cached_tokens)


def _read_logprob(token_id: int, entries: dict[int, Any], num_top: int) -> TokenLogprob:
    logprobs = {id_: entry.logprob for id_, entry in entries.items()}
    ranked = sorted(logprobs.items(), key=lambda pair: -pair[1])
    # A greedy token may be missing where it ties with the top one.
    return TokenLogprob(token_id, logprobs.get(token_id, ranked[0][1]), _allowed(ranked[:num_top]))


def _rank_rows(logits: Any, token_ids: list[int], num_top: int) -> list[TokenLogprob]:
    ranked = []
    for row, token_id in zip(logits, token_ids, strict=True):
        logprobs = row.float().log_softmax(-1)
        values, ids = logprobs.topk(num_top)
        top = _allowed(zip(ids.tolist(), values.tolist(), strict=True))
        ranked.append(TokenLogprob(token_id, logprobs[token_id].item(), top))
    return ranked


def _allowed(top: Iterable[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    """Without the tokens that a guide has masked."""
    return tuple(pair for pair in top if math.isfinite(pair[1]))
