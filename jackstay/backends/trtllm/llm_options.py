"""`--llm-options`: which further arguments `LLM` may get, and what they leave to requests."""

import json
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

from jackstay.backends.trtllm.features import ENGINE_FEATURES, SAMPLING, Features
from jackstay.backends.trtllm.releases import Release
from jackstay.config import GpuOptions
from jackstay.errors import SetupError

_FLAGS = {
    "trust_remote_code": "--trust-remote-code",
    "revision": "--revision",
    "tensor_parallel_size": "--tensor-parallel",
    "pipeline_parallel_size": "--pipeline-parallel",
    "max_batch_size": "--max-batch-size",
    "max_seq_len": "--max-seq-len",
    "max_num_tokens": "--max-num-tokens",
    "kv_cache_config.enable_block_reuse": "--prefix-cache or --no-prefix-cache",
    "kv_cache_config.free_gpu_memory_fraction": "--kv-cache-fraction",
}
_OWN_MODEL = "jackstay compiles guides for the model that it is given, and for its tokenizer"
_TREE = "guides mask a chain of drafts, not a tree"
# The one value that each of these may have, and why. None means that it must be left out.
_FIXED: dict[str, tuple[Any, str]] = {
    "model": (None, _OWN_MODEL),
    "tokenizer": (None, _OWN_MODEL),
    "skip_tokenizer_init": (False, "guides need the tokenizer"),
    "backend": ("pytorch", "jackstay runs that backend of `LLM`"),
    "dtype": ("auto", "`LLM` always uses the checkpoint's"),
    "sampler_type": (None, "jackstay picks the sampler that honours the most settings"),
    "max_beam_width": (1, "every request would have to search that many beams, without a guide"),
    "enable_chunked_prefill": (True, "a long prompt would fail"),
    "num_postprocess_workers": (0, "jackstay reads the token ids itself"),
    "cache_transceiver_config": (None, "jackstay does not serve disaggregated"),
    "generation_config": (None, "its defaults would override a request's sampling"),
    "scheduler_config.capacity_scheduler_policy": (
        "GUARANTEED_NO_EVICT",
        "a request that is evicted loses its place in its grammar",
    ),
    "kv_cache_config.enable_partial_reuse": (False, "one client could probe another's prompt"),
    "speculative_config.is_public_pool": (False, "one client could probe another's text"),
    "speculative_config.eagle_choices": (None, _TREE),
    "speculative_config.use_dynamic_tree": (False, _TREE),
}
_DRAFT_TYPES = ("NGram", "Eagle", "Eagle3", "MTP", "DraftTarget")
_ALL_FEATURES = ENGINE_FEATURES | {"min_p", "top_logprobs", "prompt_logprobs"}


@dataclass(frozen=True)
class LlmSetup:
    options: dict[str, Any]
    """In the form of trtllm-serve's extra options."""
    features: Features
    uses_cpp_sampler: bool

    @classmethod
    def choose(cls, gpu: GpuOptions, release: Release) -> Self:
        """Refuses options that would break a guide or let one request read another."""
        options = json.loads(gpu.llm_options or "{}")
        _check_options(options, gpu.grammar_engine)
        if not (drafts := options.get("speculative_config")):
            features = Features("The pytorch backend", _ALL_FEATURES)
            return cls(options, features, release.needs_cpp_sampler)
        features = _list_draft_features(drafts, release)
        if gpu.grammar_engine == "xgrammar" and "bad_words" not in features.names:
            raise SetupError(
                "These drafts need --grammar-engine llguidance. Their sampler cannot ban tokens, "
                "and xgrammar would let a special token pass for the text of its name."
            )
        if drafts["decoding_type"] == "NGram":
            drafts["is_public_pool"] = False
        return cls(options, features, uses_cpp_sampler=False)


def has_fp8_kv_cache(gpu: GpuOptions) -> bool:
    return _look_up(json.loads(gpu.llm_options or "{}"), "kv_cache_config.dtype") == "fp8"


def _check_options(options: dict[str, Any], grammar_engine: str) -> None:
    for section in ("kv_cache_config", "scheduler_config", "speculative_config"):
        if not isinstance(options.get(section, {}), dict):
            raise SetupError(f"--llm-options: `{section}` must be a mapping.")
    for path, flag in _FLAGS.items():
        if _look_up(options, path) is not None:
            raise SetupError(f"--llm-options cannot set `{path}`: use {flag}.")
    fixed = _FIXED | {"guided_decoding_backend": (grammar_engine, "--grammar-engine chooses it")}
    for path, (allowed, reason) in fixed.items():
        if (value := _look_up(options, path)) not in (None, allowed):
            raise SetupError(f"--llm-options cannot set `{path}` to {value!r}: {reason}.")


def _look_up(options: dict[str, Any], path: str) -> Any:
    *sections, key = path.split(".")
    return reduce(lambda within, section: within.get(section, {}), sections, options).get(key)


def _list_draft_features(drafts: dict[str, Any], release: Release) -> Features:
    if (kind := drafts.get("decoding_type")) not in _DRAFT_TYPES:
        raise SetupError(
            "--llm-options: `speculative_config.decoding_type` must be one of "
            f"{', '.join(_DRAFT_TYPES)}. Others lose guides, or share drafts among clients."
        )
    names: frozenset[str]
    if kind != "NGram":
        # These verify drafts inside the model: no logit is edited, and none is reported.
        may_sample = drafts.get("allow_advanced_sampling") and kind != "MTP"
        names = SAMPLING if may_sample else frozenset()
    elif release.needs_cpp_sampler:
        names = SAMPLING | {"logit_bias", "logprobs", "top_logprobs"}
    else:
        names = _ALL_FEATURES - {"prompt_logprobs"}
    return Features(f"The pytorch backend with {kind} drafts", names)
