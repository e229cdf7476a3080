"""The step from trtllm-serve's YAML to `LLM`'s arguments."""

from dataclasses import dataclass

from .params import KvCacheConfig


@dataclass(kw_only=True)
class DecodingConfig:
    decoding_type: str
    max_draft_len: int
    max_matching_ngram_size: int = 0
    is_public_pool: bool = True
    speculative_model: str | None = None
    allow_advanced_sampling: bool = False


def update_llm_args_with_extra_dict(llm_args, llm_args_dict, extra_llm_api_options=None):
    classes = {"kv_cache_config": KvCacheConfig, "speculative_config": DecodingConfig}
    return llm_args | {
        name: classes[name](**value) if name in classes else value
        for name, value in llm_args_dict.items()
    }
