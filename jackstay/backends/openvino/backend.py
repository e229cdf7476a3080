"""The `cpu` backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jackstay.backends.base import NO_THREAD_POOLS, Backend, BuildPlan, LaunchSettings
from jackstay.backends.gpus import visible_gpus
from jackstay.backends.openvino import stored_engine
from jackstay.backends.openvino.architecture import Architecture
from jackstay.backends.openvino.processor import prefers_w8a8
from jackstay.backends.options import check_engine_vocabulary, refuse_tensorrt_options
from jackstay.config import BuildOptions, Deployment
from jackstay.errors import SetupError
from jackstay.models.cache import Recipe
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report

if TYPE_CHECKING:
    from jackstay.core.runtime import Runtime
    from jackstay.models.tokenizer import Tokenizer


class CpuBackend(Backend):
    options = frozenset({"kv_cache_mib", "jump_forward", "drafts", "threads"})
    packages = ("ml_dtypes", "openvino", "safetensors")
    extra = "local"
    launch = LaunchSettings(
        triton_flags=("--pinned-memory-pool-byte-size=0", "--allow-gpu-metrics=false"),
        environment=NO_THREAD_POOLS,
    )

    def claim(self, checkpoint: Checkpoint | None) -> str | None:
        return None if visible_gpus() else "no NVIDIA GPU is visible"

    def recognizes_engine(self, engine_dir: Path) -> bool:
        return (engine_dir / stored_engine.DESCRIPTION_FILE).is_file()

    def check_model(self, checkpoint: Checkpoint, options: BuildOptions) -> None:
        refuse_tensorrt_options(options)
        _choose_precision(options)
        try:
            Architecture.from_config(checkpoint.config)
        except KeyError as key:
            raise SetupError(f"{checkpoint.folder / 'config.json'} lacks {key}.") from key
        super().check_model(checkpoint, options)

    def plan_build(self, checkpoint: Checkpoint, options: BuildOptions) -> BuildPlan:
        precision = _choose_precision(options)

        def make(output: Path, scratch: Path) -> None:
            if not checkpoint.has_safetensors:
                raise SetupError(
                    f"{checkpoint.name} has only pickled weights, and the cpu backend reads "
                    "safetensors. Load it with transformers and write a folder with "
                    "`save_pretrained`."
                )
            checkpoint.link_into(scratch / "checkpoint")
            first = "int8" if precision == "int4" else precision
            # Either layout of 8 bits runs on any processor, so the recipe need not say which.
            is_w8a8 = precision == "int8" and prefers_w8a8()
            stored_engine.export_engine(
                scratch / "checkpoint", output, "w8a8" if is_w8a8 else first
            )
            if precision == "int4":
                from jackstay.backends.openvino.int4 import reduce_to_int4

                report("Fitting the weights to 4 bits, which takes minutes per billion of them")
                reduce_to_int4(output, checkpoint.config.get("bos_token_id"))

        recipe = Recipe(
            kind="openvino",
            model=checkpoint.hub_id or checkpoint.name,
            revision=checkpoint.revision,
            settings={"format": stored_engine.ENGINE_FORMAT, "precision": precision},
        )
        return BuildPlan(recipe, [f"export the weights for OpenVINO as {precision}"], make)

    def describe_memory(self, checkpoint: Checkpoint, options: BuildOptions) -> Iterator[str]:
        precision = _choose_precision(options)
        is_full = precision == "float32"
        actual = {"dtype": precision} if is_full else {"dtype": "auto", "quantization": precision}
        return super().describe_memory(checkpoint, options.model_copy(update=actual))

    def check_engine(self, engine_dir: Path, checkpoint: Checkpoint, options: BuildOptions) -> None:
        refuse_tensorrt_options(options)
        if not self.recognizes_engine(engine_dir):
            raise SetupError(
                f"{engine_dir} holds no CPU engine: {stored_engine.DESCRIPTION_FILE} is missing."
            )
        _, weights = stored_engine.read_engine(engine_dir)
        check_engine_vocabulary(len(weights["embeddings"]), checkpoint)

    def load_runtime(self, deployment: Deployment, tokenizer: "Tokenizer") -> "Runtime":
        from jackstay.backends.openvino.runner import OpenVinoRunner
        from jackstay.engine.runtime import EngineRuntime

        if deployment.engine_dir is None:
            raise SetupError("The cpu backend needs an engine: run `jackstay build` first.")
        return EngineRuntime(OpenVinoRunner(deployment.engine_dir, deployment.cpu), deployment)


def _choose_precision(options: BuildOptions) -> stored_engine.Precision:
    if options.dtype not in ("auto", "float32"):
        raise SetupError(f"The cpu backend has no --dtype {options.dtype}; it has float32.")
    match options.quantization or ("int8" if options.dtype == "auto" else "none"):
        case "int8" | "int4" as bits:
            return bits
        case "none":
            return "float32"
        case other:
            raise SetupError(
                f"The cpu backend has no --quantization {other}; it has int8, int4 and none."
            )
