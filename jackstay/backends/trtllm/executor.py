"""The `python` backend: an engine in this process, through TensorRT-LLM's executor bindings."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from datetime import timedelta
from typing import Any

from tensorrt_llm.bindings import executor as trtllm

from jackstay.backends.trtllm.driver import Order
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.runtime import TensorRTRuntime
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


def load(deployment: Deployment, tokenizer: Tokenizer) -> TensorRTRuntime:
    """Every rank calls this. On all but rank 0 it returns only when rank 0 has shut down."""
    assert deployment.engine_dir
    engine = EngineConfig.read(deployment.engine_dir)
    # The default scheduling policy never evicts, which would restart a request's grammar.
    config = trtllm.ExecutorConfig(
        max_batch_size=deployment.max_batch_size,
        enable_chunked_context=engine.paged_context,
        kv_cache_config=trtllm.KvCacheConfig(
            enable_block_reuse=deployment.prefix_cache,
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
    return TensorRTRuntime(ExecutorDriver(executor), deployment, tokenizer).within(engine)


class ExecutorDriver:
    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._inboxes: dict[int, asyncio.Queue[Any]] = {}
        self._receiver: threading.Thread | None = None
        self._is_alive = True

    async def run(self, order: Order) -> AsyncGenerator[Update, None]:
        if self._receiver is None:
            loop = asyncio.get_running_loop()
            self._receiver = threading.Thread(target=self._receive, args=(loop,), daemon=True)
            self._receiver.start()
        request_id = self._executor.enqueue_request(_to_request(order))
        inbox = self._inboxes[request_id] = asyncio.Queue()
        update = Update()
        try:
            while not update.finish_reason:
                update = _to_update(await inbox.get())
                yield update
        finally:
            del self._inboxes[request_id]
            if self._is_alive and not update.finish_reason:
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


def _to_request(order: Order) -> Any:
    guide = None
    if order.grammar is not None:
        ebnf = trtllm.GuidedDecodingParams.GuideType.EBNF_GRAMMAR
        guide = trtllm.GuidedDecodingParams(ebnf, order.grammar)
    return trtllm.Request(
        input_token_ids=order.prompt,
        max_tokens=order.max_tokens,
        streaming=order.stream,
        sampling_config=trtllm.SamplingConfig(**order.keywords_for(trtllm.SamplingConfig)),
        output_config=trtllm.OutputConfig(exclude_input_from_output=True),
        end_id=order.end_id,
        stop_words=order.stop_words or None,
        bad_words=order.bad_words or None,
        guided_decoding_params=guide,
    )


def _to_update(response: Any) -> Update:
    if isinstance(response, Exception):
        raise response
    if response.has_error():
        raise ServerError(response.error_msg)
    result = response.result
    update = Update(list(result.output_token_ids[0]))
    if result.is_final:
        reason = result.finish_reasons[0]
        if reason not in _FINISH_REASONS:
            raise ServerError(f"the request broke off ({reason})")
        update.finish_reason = _FINISH_REASONS[reason]
    return update
