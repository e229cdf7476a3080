"""How much memory a model takes, worked out from its config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jackstay.backends.options import choose_seq_len
from jackstay.config import DEFAULT_BATCH_SIZE, BuildOptions
from jackstay.models.checkpoint import Checkpoint

_WEIGHT_BYTES = {"int8": 1, "fp8": 1, "int4": 0.5, "awq": 0.5}
# The formula assumes gated MLPs and a full KV cache in every layer, as these families have.
_EXACT_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "granite")


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on each device."""

    weights: int
    kv_per_token: int
    is_reliable: bool


def estimate_memory(checkpoint: Checkpoint, options: BuildOptions) -> MemoryEstimate | None:
    """None where the config does not name its sizes in the usual way."""
    config = checkpoint.text_config
    try:
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        heads, vocab = config["num_attention_heads"], config["vocab_size"]
        mlp = _count_mlp_parameters(config)
    except KeyError:
        return None
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or hidden // heads
    attention = 2 * hidden * head_size * (heads + kv_heads)
    embeddings = vocab * hidden * (1 if config.get("tie_word_embeddings") else 2)

    float_bytes = 4 if options.dtype == "float32" else 2
    weight_bytes = _WEIGHT_BYTES.get(options.quantization or "none", float_bytes)
    tensor, pipeline = options.tensor_parallel or 1, options.pipeline_parallel or 1
    weights = layers * (attention + mlp) * weight_bytes + embeddings * float_bytes
    kv_width = 2 * max(1, kv_heads // tensor) * head_size * float_bytes
    return MemoryEstimate(
        weights=int(weights / (tensor * pipeline)),
        kv_per_token=kv_width * -(-layers // pipeline),
        is_reliable=config.get("model_type") in _EXACT_TYPES and not checkpoint.is_quantized,
    )


def describe_memory(
    checkpoint: Checkpoint, options: BuildOptions, heading: str = "Memory"
) -> Iterator[str]:
    if not (estimate := estimate_memory(checkpoint, options)):
        yield "Memory:  no estimate; the model's config does not state its sizes in the usual way"
        return
    max_seq_len = choose_seq_len(checkpoint, options)
    batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
    sequence = estimate.kv_per_token * max_seq_len
    rows = {
        "weights": estimate.weights,
        "KV cache for one token": estimate.kv_per_token,
        f"KV cache for one sequence of {max_seq_len} tokens": sequence,
        f"KV cache for {batch_size} such sequences": sequence * batch_size,
        "least to serve, before activations": estimate.weights + sequence,
    }
    yield f"{heading}, {'' if estimate.is_reliable else 'roughly '}estimated:"
    yield from (f"  {label:<44}{format_size(size):>11}" for label, size in rows.items())


def format_size(num_bytes: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        num_bytes /= 1024
        if num_bytes < 1024 or unit == "GiB":
            break
    return f"{num_bytes:.1f} {unit}"


def _count_mlp_parameters(config: dict[str, Any]) -> int:
    experts = config.get("num_local_experts") or config.get("num_experts") or 1
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    return 3 * config["hidden_size"] * width * experts
