"""How much memory a model takes, worked out from its config."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.machine import Gpu
from jackstay.config import BuildOptions
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from jackstay.config import Deployment

_WEIGHT_BYTES = {"int8": 1, "fp8": 1, "int4": 0.5, "awq": 0.5}
_MIB = 2**20
# The CUDA context and TensorRT's activations, for advice only. A refusal counts what is certain.
_HEADROOM = 3 * 2**30
# Gated MLPs and a full KV cache in every layer. Elsewhere the formula is only a guide.
_EXACT_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "granite")


@dataclass(frozen=True)
class Estimate:
    """Bytes on each device."""

    weights: int
    kv_per_token: int
    is_reliable: bool

    def check_fits(self, gpu: Gpu, max_seq_len: int, kv_cache_fraction: float) -> None:
        """Refuse a deployment whose KV cache could not hold one sequence."""
        if not (self.is_reliable and gpu.memory_mib):
            return
        free = gpu.memory_mib * _MIB - self.weights
        needed = self.kv_per_token * max_seq_len
        if free * kv_cache_fraction >= needed:
            return
        fixes = ["--quantization", "more GPUs (--tensor-parallel)"]
        usable = free - _HEADROOM
        if (num_tokens := int(usable * kv_cache_fraction / self.kv_per_token)) >= 256:
            fixes.insert(0, f"--max-seq-len {num_tokens // 256 * 256}")
        if usable * 0.9 >= needed:
            fixes.insert(0, "--kv-cache-fraction 0.9")
        raise SetupError(
            f"{gpu.name} has {format_size(gpu.memory_mib * _MIB)}. The weights take about "
            f"{format_size(self.weights)} of it, and the KV cache ({kv_cache_fraction:.0%} of the "
            f"rest) could not hold one sequence of {max_seq_len} tokens, {format_size(needed)}. "
            f"Try {', or '.join(fixes)}."
        )


def estimate_memory(checkpoint: Checkpoint, options: BuildOptions) -> Estimate | None:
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
    return Estimate(
        weights=int(weights / (tensor * pipeline)),
        kv_per_token=kv_width * -(-layers // pipeline),
        is_reliable=config.get("model_type") in _EXACT_TYPES and not checkpoint.is_quantized,
    )


def check_memory(deployment: "Deployment", gpu: Gpu) -> None:
    """Before a launch: refuse a GPU deployment that cannot hold its longest sequence."""
    checkpoint = Checkpoint(deployment.model, deployment.checkpoint_dir)
    options = BuildOptions(
        dtype=deployment.dtype,
        tensor_parallel=deployment.tensor_parallel,
        pipeline_parallel=deployment.pipeline_parallel,
    )
    if not (estimate := estimate_memory(checkpoint, options)):
        return
    if deployment.engine_dir:
        is_halved = EngineConfig.read(deployment.engine_dir).kv_cache_quantization is not None
        estimate = replace(
            estimate,
            weights=(deployment.engine_dir / "rank0.engine").stat().st_size,
            kv_per_token=estimate.kv_per_token // (2 if is_halved else 1),
        )
    estimate.check_fits(gpu, deployment.max_seq_len, deployment.gpu.kv_cache_fraction)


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
