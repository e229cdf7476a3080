"""The `transformers` backend."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from jackstay.backends.base import Backend, LaunchSettings
from jackstay.backends.gpus import visible_gpus
from jackstay.backends.openvino.architecture import runs_on_openvino
from jackstay.backends.options import refuse_tensorrt_options
from jackstay.backends.transformers.support import check_config, find_context_limit
from jackstay.config import BuildOptions, Deployment, ModelSettings
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from jackstay.core.runtime import Runtime
    from jackstay.models.tokenizer import Tokenizer

Options = TypeVar("Options", bound=BuildOptions)


class TransformersBackend(Backend):
    options = frozenset(
        {"device", "kv_cache_mib", "kv_cache_fraction", "jump_forward", "drafts", "threads"}
    )
    packages = ("torch", "accelerate")
    extra = "transformers"
    launch = LaunchSettings(
        triton_flags=("--pinned-memory-pool-byte-size=0",),
        environment={"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
    )

    def claim(self, checkpoint: Checkpoint | None) -> str | None:
        has_nvidia_gpu = bool(visible_gpus())
        # Importing torch takes seconds, so it is asked only where there may be a GPU.
        if (has_nvidia_gpu or sys.platform == "darwin") and self.is_installed():
            from jackstay.backends.transformers.devices import choose_device

            if (device := choose_device(None)).type != "cpu":
                return f"torch can use {device.type.upper()}, and TensorRT-LLM cannot run here"
        if checkpoint and not has_nvidia_gpu and not runs_on_openvino(checkpoint.config):
            return f"no NVIDIA GPU is visible, and cpu cannot run {checkpoint.architecture}"
        return None

    def check_model(self, checkpoint: Checkpoint, options: BuildOptions) -> None:
        refuse_tensorrt_options(options)
        if options.quantization not in (None, "none"):
            raise SetupError(
                "The transformers backend does not quantize. Name a checkpoint that is already "
                "quantized."
            )
        check_config(checkpoint.text_config)
        super().check_model(checkpoint, _limit_context(checkpoint, options))

    def describe_memory(self, checkpoint: Checkpoint, options: BuildOptions) -> Iterator[str]:
        return super().describe_memory(checkpoint, _limit_context(checkpoint, options))

    def configure(
        self, checkpoint: Checkpoint, engine_dir: Path | None, settings: ModelSettings
    ) -> dict[str, Any]:
        return super().configure(checkpoint, engine_dir, _limit_context(checkpoint, settings))

    def load_runtime(self, deployment: Deployment, tokenizer: "Tokenizer") -> "Runtime":
        from jackstay.backends.transformers.runner import load_runner
        from jackstay.engine.runtime import EngineRuntime

        return EngineRuntime(load_runner(deployment), deployment)


def _limit_context(checkpoint: Checkpoint, options: Options) -> Options:
    if not (limit := find_context_limit(checkpoint.text_config)):
        return options
    if (options.max_seq_len or 0) > limit:
        raise SetupError(
            f"The transformers backend runs {checkpoint.name} up to --max-seq-len {limit}. Beyond "
            "that, its LongRoPE would change the positions of every sequence in the batch."
        )
    return options.model_copy(update={"max_seq_len": options.max_seq_len or limit})
