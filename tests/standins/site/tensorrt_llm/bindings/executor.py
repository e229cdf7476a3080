"""The executor bindings: plain values with the checks of the C++ constructors, and `Executor`."""

import json
import queue
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from enum import Enum
from pathlib import Path

import standin_machine as machine

from .._mpi import World

ModelType = Enum("ModelType", "DECODER_ONLY ENCODER_ONLY ENCODER_DECODER")
BatchingType = Enum("BatchingType", "STATIC INFLIGHT")
FinishReason = Enum("FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH TIMED_OUT CANCELLED")
CapacitySchedulerPolicy = Enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT")


def check(condition, message):
    if not condition:
        raise RuntimeError(f"[TensorRT-LLM][ERROR] Assertion failed: {message}")


def _check_types(values, kind):
    if not all(value is None or type(value) is kind for value in values):
        raise TypeError("__init__(): incompatible function arguments")


@dataclass(kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    sink_token_length: int | None = None
    free_gpu_memory_fraction: float | None = None
    max_attention_window: list | None = None
    enable_partial_reuse: bool = True


@dataclass
class SchedulerConfig:
    capacity_scheduler_policy: Enum = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT


@dataclass
class GuidedDecodingConfig:
    GuidedDecodingBackend = Enum("GuidedDecodingBackend", "XGRAMMAR LLGUIDANCE")

    backend: Enum
    encoded_vocab: list | None = None
    tokenizer_str: str | None = None
    stop_token_ids: list | None = None

    def __post_init__(self):
        _check_types([*(self.encoded_vocab or []), self.tokenizer_str], str)
        _check_types(self.stop_token_ids or [], int)


@dataclass(kw_only=True)
class ExecutorConfig:
    max_beam_width: int = 1
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    enable_chunked_context: bool = False
    normalize_log_probs: bool = True
    batching_type: Enum = BatchingType.INFLIGHT
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_queue_size: int | None = None
    guided_decoding_config: GuidedDecodingConfig | None = None


@dataclass
class GuidedDecodingParams:
    GuideType = Enum("GuideType", "JSON JSON_SCHEMA REGEX EBNF_GRAMMAR STRUCTURAL_TAG")

    guide_type: Enum
    guide: str | None = None

    def __post_init__(self):
        check(self.guide is not None or self.guide_type.name == "JSON", "guide must be provided")


@dataclass
class SamplingConfig:
    SHARED_WITH_LLM_API = (
        *("top_k", "top_p", "min_p", "seed", "temperature", "min_tokens", "prompt_ignore_length"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    )

    beam_width: int = 1
    _: KW_ONLY
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None

    def __post_init__(self):
        _check_types([self.top_k, self.seed, self.min_tokens, self.early_stopping], int)
        for name in ("top_k", "temperature", "min_tokens", "min_p", "seed"):
            check((getattr(self, name) or 0) >= 0, f"{name} >= 0")
        check(self.top_p is None or 0 < self.top_p <= 1, "0 < topP <= 1")
        check((self.min_p or 0) <= 1, "minP <= 1")
        check(self.repetition_penalty is None or self.repetition_penalty > 0, "penalty > 0")


@dataclass(kw_only=True)
class OutputConfig:
    return_log_probs: bool = False
    return_perf_metrics: bool = False
    exclude_input_from_output: bool = False


@dataclass
class Request:
    input_token_ids: list
    max_tokens: int
    _: KW_ONLY
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | None = None
    pad_id: int | None = None
    bad_words: list | None = None
    stop_words: list | None = None
    embedding_bias: object = None
    client_id: int | None = None
    cache_salt_id: int | None = None
    guided_decoding_params: GuidedDecodingParams | None = None

    def __post_init__(self):
        words = [*(self.bad_words or []), *(self.stop_words or [])]
        _check_types([self.input_token_ids, self.bad_words, self.stop_words, *words], list)
        _check_types([*self.input_token_ids, self.max_tokens, self.end_id, self.pad_id], int)
        check(self.input_token_ids, "!mInputTokenIds.empty()")
        check(self.max_tokens > 0, "mMaxNewTokens > 0")
        check(all(words), "a word list holds an empty word")
        check(0 <= (self.cache_salt_id or 0) < 2**64, "cacheSaltID is a uint64")
        is_guided_beam = self.guided_decoding_params and self.sampling_config.beam_width > 1
        check(not is_guided_beam, "Guided decoding does not support with beam search.")


@dataclass
class Result:
    output_token_ids: list
    finish_reasons: list
    is_final: bool
    log_probs: list | None = None
    cum_log_probs: list | None = None
    _sequence: object = None


@dataclass
class Response:
    request_id: int
    _result: Result | None = None
    _error: str | None = None

    def has_error(self):
        return self._error is not None

    @property
    def error_msg(self):
        check(self.has_error(), "Cannot get the error message for a response without error")
        return self._error

    @property
    def result(self):
        check(not self.has_error(), "Cannot get the result for a response with an error")
        return self._result


class Executor:
    def __init__(self, model_path, model_type, executor_config):
        check(machine.has_engines(), "engines have been removed")
        check(model_type is ModelType.DECODER_ONLY, "the engine is a decoder")
        folder = Path(model_path)
        engine = json.loads((folder / "config.json").read_text())
        check(engine["version"] == machine.read("version"), "Failed to deserialize cuda engine")
        self._world = World()
        size = engine["pretrained_config"]["mapping"]["world_size"]
        check(self._world.size == size, f"mpiSize ({self._world.size}) == tp * pp * cp ({size})")
        check(size <= machine.read("num_gpus"), "invalid device ordinal")
        machine.record(
            "executor",
            rank=self._world.rank,
            max_batch_size=executor_config.max_batch_size,
            enable_chunked_context=executor_config.enable_chunked_context,
            **vars(executor_config.kv_cache_config),
        )
        self._responses = queue.SimpleQueue()
        self._batcher = None
        if self._world.rank == 0:
            from .._engine import start_engine

            self._batcher = start_engine(folder, engine, executor_config)
        self._world.gather()

    def can_enqueue_requests(self):
        return self._batcher is not None and self._batcher.is_running()

    def enqueue_request(self, request):
        check(self.can_enqueue_requests(), "Shutdown called, or this is not the leader rank")
        return self._batcher.enqueue(request, self._responses.put)

    def await_responses(self, timeout=None):
        check(self.can_enqueue_requests(), "Shutdown called, or this is not the leader rank")
        _check_types([timeout], timedelta)
        try:
            first = self._responses.get(timeout=timeout and timeout.total_seconds())
        except queue.Empty:
            return []
        return [first, *(self._responses.get() for _ in range(self._responses.qsize()))]

    def cancel_request(self, id):
        check(self.can_enqueue_requests(), "Shutdown called, or this is not the leader rank")
        self._batcher.cancel(id)

    def shutdown(self):
        """On a worker rank this waits for the leader's end."""
        if self._batcher:
            self._batcher.shutdown()
        self._world.leave()
