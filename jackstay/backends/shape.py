"""A deployment's sizes: as they were asked for, or as far as its engine allows."""

from pathlib import Path
from typing import Any

from jackstay.backends.build_plan import choose_seq_len
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.config import DEFAULT_BATCH_SIZE, BuildOptions
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report


def shape_as_asked(
    checkpoint: Checkpoint, options: BuildOptions, prefix_cache: bool | None
) -> dict[str, Any]:
    return {
        "dtype": options.dtype,
        "tensor_parallel": options.tensor_parallel or 1,
        "pipeline_parallel": options.pipeline_parallel or 1,
        "max_batch_size": options.max_batch_size or DEFAULT_BATCH_SIZE,
        "max_seq_len": choose_seq_len(checkpoint, options),
        "max_num_tokens": options.max_num_tokens,
        "prefix_cache": prefix_cache is not False,
    }


def shape_of_engine(
    engine_dir: Path, options: BuildOptions, prefix_cache: bool | None
) -> dict[str, Any]:
    engine = EngineConfig.read(engine_dir)
    for name in ("tensor_parallel", "pipeline_parallel", "max_batch_size", "max_seq_len"):
        asked, built = getattr(options, name), getattr(engine, name)
        if asked and (asked > built if name.startswith("max_") else asked != built):
            raise SetupError(
                f"--{name.replace('_', '-')} is {asked}, but the engine in {engine_dir} was built "
                f"for {built}. Leave the flag out, or build the engine again."
            )
    if not engine.can_reuse_kv_cache and prefix_cache is not False:
        obstacle = (
            "KV cache reuse needs an engine built with --use_paged_context_fmha enable "
            "and without --gather_context_logits"
        )
        if prefix_cache:
            raise SetupError(f"--prefix-cache cannot be used: {obstacle}.")
        report(f"The prefix cache is off: {obstacle}.")
    return {
        "tensor_parallel": engine.tensor_parallel,
        "pipeline_parallel": engine.pipeline_parallel,
        "max_batch_size": options.max_batch_size or engine.max_batch_size,
        "max_seq_len": options.max_seq_len or engine.max_seq_len,
        "max_num_tokens": engine.max_num_tokens,
        "prefix_cache": engine.can_reuse_kv_cache and prefix_cache is not False,
    }
