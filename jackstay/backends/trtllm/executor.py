"""The `python` backend: an engine in this process, through TensorRT-LLM's executor bindings."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from datetime import timedelta
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm.bindings import executor as trtllm

from jackstay.backends.trtllm.attention import read_attention_windows
from jackstay.backends.trtllm.driver import ExecutorRequest, add_engine_logprobs
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.features import ENGINE_FEATURES, Features
from jackstay.backends.trtllm.releases import find_release
from jackstay.backends.trtllm.runtime import TensorRTEngineRuntime
from jackstay.backends.trtllm.tokenizer_info import describe_tokenizer
from jackstay.config import Deployment
from jackstay.core.runtime import Update
from jackstay.errors import ServerError
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import FinishReason

_POLL = timedelta(milliseconds=100)
_FINISH_REASONS: dict[Any, FinishReason] = {
    trtllm.FinishReason.END_ID: "stop",
    trtllm.FinishReason.STOP_WORDS: "stop",
    trtllm.FinishReason.LENGTH: "length",
}


def load(deployment: Deployment, tokenizer: Tokenizer) -> TensorRTEngineRuntime:
    """Every rank calls this. On all but rank 0 it returns only when rank 0 has shut down."""
    assert deployment.engine_dir
    find_release(tensorrt_llm.__version__, deployment.gpu)
    engine = EngineConfig.read(deployment.engine_dir)
    windows = read_attention_windows(deployment.checkpoint_dir, engine.max_seq_len)
    # The default scheduling policy never evicts, which would restart a request's grammar.
    config = trtllm.ExecutorConfig(
        max_batch_size=deployment.max_batch_size,
        max_beam_width=deployment.max_beam_width,
        enable_chunked_context=engine.paged_context,
        # Normalized over the top k, a greedy token would always have probability 1.
        normalize_log_probs=False,
        kv_cache_config=trtllm.KvCacheConfig(
            enable_block_reuse=deployment.prefix_cache,
            # Part of a block would let a client find another's prompt token by token.
            enable_partial_reuse=False,
            max_attention_window=windows,
            free_gpu_memory_fraction=deployment.gpu.kv_cache_fraction,
        ),
        guided_decoding_config=trtllm.GuidedDecodingConfig(
            backend=trtllm.GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR,
            **describe_tokenizer(tokenizer),
        ),
    )
    executor = trtllm.Executor(str(deployment.engine_dir), trtllm.ModelType.DECODER_ONLY, config)
    if not executor.can_enqueue_requests():
        executor.shutdown()
    driver = ExecutorDriver(executor, engine.vocab_size)
    return TensorRTEngineRuntime(driver, deployment, tokenizer, engine)


class ExecutorDriver:
    features = Features("The python backend", ENGINE_FEATURES | {"min_p"})

    def __init__(self, executor: Any, vocab_size: int) -> None:
        self._executor = executor
        self._vocab_size = vocab_size
        self._inboxes: dict[int, asyncio.Queue[Any]] = {}
        self._receiver: threading.Thread | None = None
        self._is_alive = True

    async def run(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        if self._receiver is None:
            loop = asyncio.get_running_loop()
            self._receiver = threading.Thread(target=self._receive, args=(loop,), daemon=True)
            self._receiver.start()
        request_id = self._executor.enqueue_request(_to_binding(request, self._vocab_size))
        inbox = self._inboxes[request_id] = asyncio.Queue()
        is_final = False
        try:
            while not is_final:
                result = _read_result(await inbox.get())
                is_final = result.is_final
                for beam in range(request.beam_width):
                    yield _to_update(result, beam, request)
        finally:
            del self._inboxes[request_id]
            if self._is_alive and not is_final:
                self._executor.cancel_request(request_id)

    def is_alive(self) -> bool:
        return self._is_alive

    def close(self) -> None:
        self._is_alive = False
        if self._receiver:
            self._receiver.join()
        self._executor.shutdown()

    def _receive(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self._is_alive:
                responses = self._executor.await_responses(timeout=_POLL)
                if responses and not loop.is_closed():
                    loop.call_soon_threadsafe(self._deliver, responses)
        except Exception as error:
            self._is_alive = False
            loop.call_soon_threadsafe(self._fail_all, error)

    def _deliver(self, responses: list[Any]) -> None:
        for response in responses:
            if inbox := self._inboxes.get(response.request_id):
                inbox.put_nowait(response)

    def _fail_all(self, error: Exception) -> None:
        for inbox in self._inboxes.values():
            inbox.put_nowait(error)


def _to_binding(request: ExecutorRequest, vocab_size: int) -> Any:
    guide = bias = None
    if request.grammar is not None:
        ebnf = trtllm.GuidedDecodingParams.GuideType.EBNF_GRAMMAR
        guide = trtllm.GuidedDecodingParams(ebnf, request.grammar)
    if request.logit_bias:
        bias = torch.from_numpy(request.make_embedding_bias(vocab_size))
    return trtllm.Request(
        input_token_ids=request.prompt,
        max_tokens=request.max_tokens,
        streaming=request.stream,
        sampling_config=trtllm.SamplingConfig(**request.sampling),
        output_config=trtllm.OutputConfig(
            exclude_input_from_output=True, return_log_probs=request.wants_logprobs
        ),
        end_id=request.end_id,
        stop_words=request.stop_words or None,
        bad_words=request.bad_words or None,
        embedding_bias=bias,
        guided_decoding_params=guide,
        cache_salt_id=request.cache_salt,
    )


def _read_result(response: Any) -> Any:
    if isinstance(response, Exception):
        raise response
    if response.has_error():
        raise ServerError(response.error_msg)
    return response.result


def _to_update(result: Any, beam: int, request: ExecutorRequest) -> Update:
    update = Update(list(result.output_token_ids[beam]))
    if request.wants_logprobs:
        add_engine_logprobs(update, request, result.log_probs[beam], result.cum_log_probs[beam])
    if result.is_final and request.beam_width > 1:
        # The reasons belong to the beams of the last step, not to the finished ones.
        update.finish_reason = request.infer_finish_reason(len(update.token_ids))
    elif result.is_final:
        reason = result.finish_reasons[beam]
        if reason not in _FINISH_REASONS:
            raise ServerError(f"the request broke off ({reason})")
        update.finish_reason = _FINISH_REASONS[reason]
    return update
