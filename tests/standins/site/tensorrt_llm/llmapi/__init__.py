from .llm import LLM, RequestError, RequestOutput, TorchLlmArgs
from .params import GuidedDecodingParams, KvCacheConfig, QuantAlgo, QuantConfig, SamplingParams

__all__ = [
    "LLM",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "QuantAlgo",
    "QuantConfig",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "TorchLlmArgs",
]
