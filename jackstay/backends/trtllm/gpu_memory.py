"""Refusals of a model whose weights and one full sequence would not fit a GPU."""

from dataclasses import replace
from typing import Any, get_args

from jackstay.backends.gpus import Gpu, visible_gpus
from jackstay.backends.memory import MemoryEstimate, estimate_memory, format_size
from jackstay.backends.options import choose_seq_len
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.llm_options import has_fp8_kv_cache
from jackstay.config import BuildOptions, Deployment, Dtype, GpuOptions
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint

_MIB = 2**20
# A guess at the CUDA context and TensorRT's activations. It shapes the advice, never a refusal.
_HEADROOM = 3 * 2**30


def read_dtype(checkpoint: Checkpoint) -> Dtype:
    """The type that the checkpoint's config states, which `LLM` takes whatever it is told."""
    config = checkpoint.text_config
    dtype: Any = config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in get_args(Dtype) else "auto"


def check_build_fits(checkpoint: Checkpoint, options: BuildOptions) -> None:
    """An engine runs on the kind of GPU that builds it, so this machine's GPU is the measure."""
    if (gpus := visible_gpus()) and (estimate := estimate_memory(checkpoint, options)):
        max_seq_len = choose_seq_len(checkpoint, options)
        _check_fits(estimate, gpus[0], max_seq_len, GpuOptions().kv_cache_fraction)


def check_deployment_fits(deployment: Deployment, gpu: Gpu) -> None:
    """Before a launch, when the size of an engine's weights is known exactly."""
    checkpoint = Checkpoint(deployment.model, deployment.checkpoint_dir)
    options = BuildOptions(
        dtype=deployment.dtype if deployment.engine_dir else read_dtype(checkpoint),
        tensor_parallel=deployment.tensor_parallel,
        pipeline_parallel=deployment.pipeline_parallel,
    )
    if not (estimate := estimate_memory(checkpoint, options)):
        return
    is_halved = has_fp8_kv_cache(deployment.gpu)
    if deployment.engine_dir:
        is_halved = EngineConfig.read(deployment.engine_dir).kv_cache_quantization is not None
        weights = (deployment.engine_dir / "rank0.engine").stat().st_size
        estimate = replace(estimate, weights=weights)
    if is_halved:
        estimate = replace(estimate, kv_per_token=estimate.kv_per_token // 2)
    _check_fits(estimate, gpu, deployment.max_seq_len, deployment.gpu.kv_cache_fraction)


def _check_fits(
    estimate: MemoryEstimate, gpu: Gpu, max_seq_len: int, kv_cache_fraction: float
) -> None:
    """Refuse a deployment whose KV cache could not hold one sequence."""
    if not (estimate.is_reliable and gpu.memory_mib):
        return
    free = gpu.memory_mib * _MIB - estimate.weights
    needed = estimate.kv_per_token * max_seq_len
    if free * kv_cache_fraction >= needed:
        return
    fixes = ["--quantization", "more GPUs (--tensor-parallel)"]
    usable = free - _HEADROOM
    if (num_tokens := int(usable * kv_cache_fraction / estimate.kv_per_token)) >= 256:
        fixes.insert(0, f"--max-seq-len {num_tokens // 256 * 256}")
    if usable * 0.9 >= needed:
        fixes.insert(0, "--kv-cache-fraction 0.9")
    raise SetupError(
        f"{gpu.name} has {format_size(gpu.memory_mib * _MIB)}. The weights take about "
        f"{format_size(estimate.weights)} of it, and the KV cache ({kv_cache_fraction:.0%} of the "
        f"rest) could not hold one sequence of {max_seq_len} tokens, {format_size(needed)}. "
        f"Try {', or '.join(fixes)}."
    )
