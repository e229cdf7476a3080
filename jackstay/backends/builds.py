"""From a model's name to everything that its backend loads."""

from dataclasses import dataclass, replace
from pathlib import Path

from jackstay.backends.build_plan import Plan, choose_seq_len, refuse_options
from jackstay.backends.choice import choose_backend, require_tensorrt_llm
from jackstay.backends.openvino.build_plan import plan_cpu_engine
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.build_plan import check_parallelism, plan_tensorrt_engine
from jackstay.backends.trtllm.memory import estimate_memory
from jackstay.backends.trtllm.tokenizer_info import build_tokenizer_info
from jackstay.config import Backend, BuildOptions, GpuOptions
from jackstay.errors import SetupError
from jackstay.models.cache import build_once, is_built
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report
from jackstay.models.sources import fetch_checkpoint, fetch_weights


@dataclass(frozen=True)
class Build:
    backend: Backend
    checkpoint: Checkpoint
    engine_dir: Path | None
    """None for `pytorch`, which loads the checkpoint."""
    tokenizer_info: Path | None = None


def build(model: str | Path, options: BuildOptions) -> Build:
    """Fetch and build what the cache lacks. Whatever can be refused is, before any weights come."""
    checkpoint = fetch_configs(model, options)
    backend = choose_backend(checkpoint, options)
    if backend != "cpu":
        require_tensorrt_llm(backend, checkpoint)
    if (plan := plan_engine(checkpoint, backend, options)) is None:
        fetch_weights(checkpoint)
        return Build(backend, checkpoint, None)
    tokenizer_info = None if backend == "cpu" else build_tokenizer_info(checkpoint)
    if not is_built(plan.recipe):
        _carry_out(plan, checkpoint, backend, options)
    return Build(backend, checkpoint, plan.recipe.folder, tokenizer_info)


def fetch_configs(model: str | Path, options: BuildOptions) -> Checkpoint:
    return fetch_checkpoint(model, False, options.revision, options.trust_remote_code)


def plan_engine(checkpoint: Checkpoint, backend: Backend, options: BuildOptions) -> Plan | None:
    """None for `pytorch`, which needs no engine."""
    if backend == "cpu":
        return plan_cpu_engine(checkpoint, options)
    if backend != "pytorch":
        return plan_tensorrt_engine(checkpoint, options)
    # That runtime loads a config with trust_remote_code=True, whatever it is told.
    if "auto_map" in checkpoint.config and not checkpoint.trust_remote_code:
        raise checkpoint.remote_code_error()
    if options.quantization not in (None, "none"):
        raise SetupError(
            "The pytorch backend does not quantize. Name a checkpoint that is already quantized, "
            "or build an engine with --backend cpp."
        )
    refuse_options(options, ["calibration_dataset"], "the pytorch backend does not quantize")
    check_parallelism(checkpoint, options)
    choose_seq_len(checkpoint, options)
    return None


def check_room(checkpoint: Checkpoint, options: BuildOptions) -> None:
    """An engine runs on the kind of GPU that builds it, so this one's memory must do."""
    if (gpus := machine.visible_gpus()) and (estimate := estimate_memory(checkpoint, options)):
        max_seq_len = choose_seq_len(checkpoint, options)
        estimate.check_fits(gpus[0], max_seq_len, GpuOptions().kv_cache_fraction)


def _carry_out(plan: Plan, checkpoint: Checkpoint, backend: Backend, options: BuildOptions) -> None:
    if backend != "cpu":
        check_room(checkpoint, options)
    fetch_weights(checkpoint)
    if backend == "cpu" and not checkpoint.has_safetensors:
        raise SetupError(
            f"{checkpoint.name} has only pickled weights, and the cpu backend reads safetensors. "
            "Load it with transformers and write a folder with `save_pretrained`."
        )

    def make(output: Path, scratch: Path) -> None:
        report(f"Building {checkpoint.name} in {plan.recipe.folder}")
        plan.make(output, scratch)
        if replace(checkpoint).revision != plan.recipe.revision:  # a copy looks at the disk anew
            raise SetupError(f"{checkpoint.folder} changed during the build. Build it again.")

    build_once(plan.recipe, make)
