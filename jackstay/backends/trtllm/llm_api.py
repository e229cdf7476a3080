"""The `pytorch` backend: TensorRT-LLM's `LLM` on the checkpoint, with no engine."""

from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import Any

from tensorrt_llm import llmapi
from tensorrt_llm.llmapi import LLM, GuidedDecodingParams, KvCacheConfig, SamplingParams

from jackstay.backends.trtllm.driver import Order
from jackstay.backends.trtllm.runtime import TensorRTRuntime
from jackstay.config import Deployment
from jackstay.core.runtime import Update
from jackstay.errors import ServerError
from jackstay.models.tokenizer import Tokenizer


def load(deployment: Deployment, tokenizer: Tokenizer) -> TensorRTRuntime:
    """One process calls this, whatever the number of GPUs: `LLM` starts its own workers."""
    arguments = {
        "model": str(deployment.checkpoint_dir),
        "trust_remote_code": deployment.trust_remote_code,
        "dtype": deployment.dtype,
        "tensor_parallel_size": deployment.tensor_parallel,
        "pipeline_parallel_size": deployment.pipeline_parallel,
        "max_batch_size": deployment.max_batch_size,
        "max_seq_len": deployment.max_seq_len,
        "enable_chunked_prefill": True,
        # Without this, guides are dropped in silence.
        "guided_decoding_backend": deployment.gpu.grammar_engine,
        "kv_cache_config": KvCacheConfig(
            enable_block_reuse=deployment.prefix_cache,
            free_gpu_memory_fraction=deployment.gpu.kv_cache_fraction,
        ),
    }
    if deployment.max_num_tokens:
        arguments["max_num_tokens"] = deployment.max_num_tokens
    # The default sampler of 1.2 ignores penalties and bad words. Later ones have no other.
    if hasattr(llmapi, "TorchLlmArgs") and "sampler_type" in llmapi.TorchLlmArgs.model_fields:
        arguments["sampler_type"] = "TRTLLMSampler"
    return TensorRTRuntime(LlmDriver(LLM(**arguments), tokenizer), deployment, tokenizer)


class LlmDriver:
    def __init__(self, llm: Any, tokenizer: Tokenizer) -> None:
        self._llm = llm
        # Each guided request bans every special token, and a model may have hundreds.
        self._spell = lru_cache(2048)(lambda *token_ids: tokenizer.hf.decode(list(token_ids)))

    async def run(self, order: Order) -> AsyncGenerator[Update, None]:
        params = self._to_params(order)
        result = self._llm.generate_async(order.prompt, params, streaming=order.stream)
        num_sent = 0
        try:
            async for _ in result:
                output = result.outputs[0]
                update = Update(
                    output.token_ids[num_sent:],
                    output.finish_reason if result.finished else None,
                    getattr(result, "cached_tokens", 0),
                )
                num_sent = len(output.token_ids)
                if result.finished and update.finish_reason not in ("stop", "length"):
                    cause = getattr(result, "error", None) or update.finish_reason
                    raise ServerError(f"the request broke off ({cause})")
                yield update
        finally:
            if not result.finished:
                result.abort()

    def is_alive(self) -> bool:
        """The method behind trtllm-serve's /health. It is private, so a release may lack it."""
        return not hasattr(self._llm, "_check_health") or self._llm._check_health()

    def close(self) -> None:
        self._llm.shutdown()

    def _to_params(self, order: Order) -> Any:
        guide = None if order.grammar is None else GuidedDecodingParams(grammar=order.grammar)
        params = SamplingParams(
            max_tokens=order.max_tokens,
            end_id=order.end_id,
            ignore_eos=order.end_id is None,
            stop_token_ids=list(order.end_token_ids[1:]) or None,
            bad=[self._spell(*word) for word in order.bad_words] or None,
            guided_decoding=guide,
            detokenize=False,
            **order.keywords_for(SamplingParams),
        )
        # `LLM` tokenizes `bad` only for a request that has no `end_id`.
        if order.bad_words and hasattr(params, "_bad_word_ids"):
            params._bad_word_ids = order.bad_words
        return params
