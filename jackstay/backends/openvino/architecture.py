"""The decoders that the CPU runtime can run, read from a Hugging Face config."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from jackstay.errors import SetupError

SUPPORTED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_DEFAULT_THETA = 10000.0


class Architecture(BaseModel):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: list[float]
    attention_factor: float = 1.0
    """YaRN lengthens every query and key by this."""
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
        # transformers 5 writes `rope_parameters`; 4 wrote `rope_theta` and `rope_scaling`.
        rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        return cls(
            hidden_size=config["hidden_size"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=head_size,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope_frequencies=_rope_frequencies(rope, head_size),
            attention_factor=_yarn_attention_factor(rope) if rope["rope_type"] == "yarn" else 1,
            sliding_windows=_sliding_windows(config),
        )


def runs_on_openvino(config: dict[str, Any]) -> bool:
    try:
        Architecture.from_config(config)
    except (SetupError, KeyError):
        return False
    return True


def _rope_frequencies(rope: dict[str, Any], head_size: int) -> list[float]:
    frequencies = rope.get("rope_theta", _DEFAULT_THETA) ** -(
        np.arange(0, head_size, 2) / head_size
    )
    match rope["rope_type"]:
        case "default":
            return frequencies.tolist()
        case "linear":
            return (frequencies / rope["factor"]).tolist()
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / math.tau
            band = [rope["low_freq_factor"], rope["high_freq_factor"]]
            return (frequencies * np.interp(turns, band, [1 / rope["factor"], 1])).tolist()
        case "yarn":
            return (frequencies * _yarn_slowdown(rope, head_size)).tolist()
        case other:
            raise _unsupported(f"RoPE scaling of type {other!r}")


def _yarn_slowdown(rope: dict[str, Any], head_size: int) -> NDArray[np.float64]:
    """Pairs that turn often within the trained context keep their speed; slow ones are divided."""
    trained_len = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]

    def find_pair(num_turns: float) -> float:
        theta = rope.get("rope_theta", _DEFAULT_THETA)
        return head_size / 2 * math.log(trained_len / (num_turns * math.tau), theta)

    first, last = find_pair(rope.get("beta_fast") or 32), find_pair(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    ramp = np.clip((np.arange(head_size // 2) - first) / (last - first or 0.001), 0, 1)
    return 1 - ramp + ramp / _yarn_factor(rope)


def _yarn_factor(rope: dict[str, Any]) -> float:
    return (
        rope["factor"] or rope["max_position_embeddings"] / rope["original_max_position_embeddings"]
    )


def _yarn_attention_factor(rope: dict[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(_yarn_factor(rope), 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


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
        f"families: {', '.join(SUPPORTED_MODEL_TYPES)}. Use --backend transformers, or with "
        "TensorRT-LLM --backend pytorch."
    )
