"""The decoders that the CPU runtime can run, read from a Hugging Face config."""

import math
from typing import Any

import numpy as np
from pydantic import BaseModel

from jackstay.errors import SetupError

SUPPORTED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class Architecture(BaseModel):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: list[float]
    sliding_windows: list[int]
    """One per layer; 0 attends to the whole context."""

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Architecture":
        if config.get("model_type") not in SUPPORTED_MODEL_TYPES:
            raise _unsupported(f"model type {config.get('model_type')!r}")
        if config.get("hidden_act", "silu") != "silu":
            raise _unsupported(f"the activation {config['hidden_act']!r}")
        if config.get("quantization_config"):
            raise _unsupported("checkpoints that are already quantized")
        num_heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // num_heads
        return cls(
            hidden_size=config["hidden_size"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=head_size,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope_frequencies=_rope_frequencies(config, head_size),
            sliding_windows=_sliding_windows(config),
        )


def _rope_frequencies(config: dict[str, Any], head_size: int) -> list[float]:
    # transformers 5 writes `rope_parameters`; 4 wrote `rope_theta` and `rope_scaling`.
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    frequencies = rope.get("rope_theta", 10000.0) ** -(np.arange(0, head_size, 2) / head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return frequencies.tolist()
        case "linear":
            return (frequencies / rope["factor"]).tolist()
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / math.tau
            band = [rope["low_freq_factor"], rope["high_freq_factor"]]
            return (frequencies * np.interp(turns, band, [1 / rope["factor"], 1])).tolist()
        case other:
            raise _unsupported(f"RoPE scaling of type {other!r}")


def _sliding_windows(config: dict[str, Any]) -> list[int]:
    layers = range(config["num_hidden_layers"])
    window = config.get("sliding_window", 4096) or 0
    if config["model_type"] == "mistral":
        return [window for _ in layers]
    if not config.get("use_sliding_window"):
        return [0 for _ in layers]
    if kinds := config.get("layer_types"):
        return [window if kind == "sliding_attention" else 0 for kind in kinds]
    return [window if layer >= config["max_window_layers"] else 0 for layer in layers]


def _unsupported(what: str) -> SetupError:
    return SetupError(
        f"The cpu backend does not support {what}. It runs unquantized checkpoints of these "
        f"families: {', '.join(SUPPORTED_MODEL_TYPES)}. Choose one of those, or serve this model "
        "on a GPU with --backend pytorch."
    )
