"""The LLM API's option classes."""

from dataclasses import dataclass, field
from enum import StrEnum

_ALGORITHMS = "W8A16 W4A16 FP8 INT8 W4A16_AWQ W4A8_AWQ W8A8_SQ_PER_CHANNEL NVFP4"
QuantAlgo = StrEnum("QuantAlgo", {name: name for name in _ALGORITHMS.split()})


@dataclass(kw_only=True)
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None
    group_size: int = 128
    smoothquant_val: float = 0.5
    has_zero_point: bool = False
    pre_quant_scale: bool = False
    exclude_modules: list | None = None


@dataclass(kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    enable_partial_reuse: bool = True
    max_attention_window: list | None = None
    max_tokens: int | None = None
    dtype: str = "auto"
    tokens_per_block: int = 32


@dataclass(kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    max_tokens: int = 32
    end_id: int | None = None
    pad_id: int | None = None
    stop_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    bad: str | list | None = None
    bad_token_ids: list | None = None
    _bad_word_ids: list | None = field(default=None, init=False)
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    temperature: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    guided_decoding: GuidedDecodingParams | None = None
    embedding_bias: object = None
    logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    ignore_eos: bool = False
    detokenize: bool = True

    def __post_init__(self):
        if self.guided_decoding and sum(map(bool, vars(self.guided_decoding).values())) > 1:
            raise ValueError("Only one guide can be used for a request")

    def _setup(self, tokenizer, generation_config):
        """Upstream runs this only for a request that has no `end_id`."""
        self.end_id = tokenizer.eos_token_id
        if self.bad is not None:
            words = [self.bad] if isinstance(self.bad, str) else self.bad
            self._bad_word_ids = [tokenizer.encode(w, add_special_tokens=False) for w in words]
        others = [token for token in generation_config.eos_token_id if token != self.end_id]
        self.stop_token_ids = [*(self.stop_token_ids or []), *others]

    def _get_bad_words(self):
        if self.bad is not None and self._bad_word_ids is None:
            raise RuntimeError("SamplingParams.bad is not processed by tokenizer")
        longer = [] if self.bad is None else self._bad_word_ids
        return [[token] for token in self.bad_token_ids or []] + longer
