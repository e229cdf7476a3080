"""The three backends on TensorRT-LLM: `cpp` and `python` run an engine, `pytorch` a checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jackstay.backends.base import Backend, BuildPlan, Check, LaunchRequest, LaunchSettings
from jackstay.backends.gpus import visible_gpus
from jackstay.backends.memory import describe_memory
from jackstay.backends.options import check_engine_vocabulary, refuse_options
from jackstay.backends.trtllm import checks, machine
from jackstay.backends.trtllm.attention import read_attention_windows
from jackstay.backends.trtllm.engine_build import (
    check_engine_options,
    check_parallelism,
    find_engine_obstacle,
    plan_engine_build,
    require_engine_builder,
)
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.gpu_memory import check_build_fits, read_dtype
from jackstay.backends.trtllm.llm_options import LlmSetup
from jackstay.backends.trtllm.releases import find_release
from jackstay.backends.trtllm.tokenizer_info import build_tokenizer_info
from jackstay.config import BuildOptions, Deployment, ModelSettings
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report

if TYPE_CHECKING:
    from jackstay.core.runtime import Runtime
    from jackstay.guides.translation import GrammarEngine
    from jackstay.models.tokenizer import Tokenizer


class TensorRTBackend(Backend):
    options = frozenset({"kv_cache_fraction", "grammar_engine", "stall_timeout_s"})
    extra = "server"
    needs_gpu = True
    takes_grammar_text = True

    def is_installed(self) -> bool:
        return machine.tensorrt_llm_version() is not None

    def check_model(self, checkpoint: Checkpoint, options: BuildOptions) -> None:
        check_parallelism(checkpoint, options)
        super().check_model(checkpoint, options)

    def describe_memory(self, checkpoint: Checkpoint, options: BuildOptions) -> Iterator[str]:
        yield from describe_memory(checkpoint, options, "Memory per GPU")
        try:
            check_build_fits(checkpoint, options)
        except SetupError as shortage:
            yield f"It would not fit here. {shortage}"

    def _find_usable_version(self) -> str | None:
        return machine.tensorrt_llm_version() if visible_gpus() else None


class PyTorchBackend(TensorRTBackend):
    """TensorRT-LLM's `LLM`, on the checkpoint."""

    options = TensorRTBackend.options | {"llm_options", "assume_trtllm_version"}
    launch = LaunchSettings(spawns_workers=True, multi_node_wrapper="trtllm-llmapi-launch")

    def claim(self, checkpoint: Checkpoint | None) -> str | None:
        version = self._find_usable_version()
        return version and find_engine_obstacle(checkpoint, version)

    def check_runtime_options(self, settings: ModelSettings) -> None:
        super().check_runtime_options(settings)
        checks.refuse_pytorch_stages(settings.pipeline_parallel or 1)
        if settings.gpu.llm_options:
            version = machine.tensorrt_llm_version() or machine.CONTAINER_VERSION
            LlmSetup.choose(settings.gpu, find_release(version, settings.gpu))

    def check_model(self, checkpoint: Checkpoint, options: BuildOptions) -> None:
        # That runtime loads a config with trust_remote_code=True, whatever it is told.
        if "auto_map" in checkpoint.config and not checkpoint.trust_remote_code:
            raise checkpoint.remote_code_error()
        if options.quantization not in (None, "none"):
            raise SetupError(
                "The pytorch backend does not quantize. Name a checkpoint that is already "
                "quantized, or build an engine with --backend cpp."
            )
        refuse_options(options, ["calibration_dataset"], "the pytorch backend does not quantize")
        refuse_options(options, ["max_beam_width"], "only TensorRT engines need it for beams")
        checks.refuse_pytorch_stages(options.pipeline_parallel or 1)
        if options.dtype not in ("auto", read_dtype(checkpoint)):
            raise SetupError(
                f"--dtype {options.dtype} cannot be used: the pytorch backend runs a checkpoint in "
                "its own type. Leave the flag out, or build an engine with --backend cpp."
            )
        super().check_model(checkpoint, options)

    def describe_memory(self, checkpoint: Checkpoint, options: BuildOptions) -> Iterator[str]:
        options = options.model_copy(update={"dtype": read_dtype(checkpoint)})
        return super().describe_memory(checkpoint, options)

    def list_grammar_engines(self, preferred: str) -> tuple["GrammarEngine", ...]:
        return ("llguidance",) if preferred == "llguidance" else ("xgrammar",)

    def check_installed(self, checkpoint: Checkpoint) -> None:
        checks.check_pytorch_release()

    def list_checks(self, request: LaunchRequest) -> dict[str, Check]:
        return {
            "TensorRT-LLM": lambda: checks.check_pytorch_launch(request),
            "GPUs": lambda: checks.check_gpus(request, self.count_ranks(request)),
        }

    def load_runtime(self, deployment: Deployment, tokenizer: "Tokenizer") -> "Runtime":
        from jackstay.backends.trtllm.llm_api import load

        return load(deployment, tokenizer)


class EngineBackend(TensorRTBackend):
    """Runs an engine that `trtllm-build` made."""

    def claim(self, checkpoint: Checkpoint | None) -> str | None:
        version = self._find_usable_version()
        if not version or find_engine_obstacle(checkpoint, version):
            return None
        return f"TensorRT-LLM {version} can build an engine"

    def recognizes_engine(self, engine_dir: Path) -> bool:
        return (engine_dir / "config.json").is_file()

    def check_runtime_options(self, settings: ModelSettings) -> None:
        super().check_runtime_options(settings)
        if settings.gpu.grammar_engine != "xgrammar":
            raise SetupError("Engines have only xgrammar. For llguidance, use --backend pytorch.")

    def check_model(self, checkpoint: Checkpoint, options: BuildOptions) -> None:
        super().check_model(checkpoint, options)
        check_engine_options(checkpoint, options)

    def list_grammar_engines(self, preferred: str) -> tuple["GrammarEngine", ...]:
        return ("xgrammar",)

    def check_installed(self, checkpoint: Checkpoint) -> None:
        require_engine_builder(checkpoint)

    def plan_build(self, checkpoint: Checkpoint, options: BuildOptions) -> BuildPlan:
        return plan_engine_build(checkpoint, options)

    def check_engine(self, engine_dir: Path, checkpoint: Checkpoint, options: BuildOptions) -> None:
        engine = EngineConfig.read(engine_dir)
        engine.check_servable(engine_dir)
        check_engine_vocabulary(engine.vocab_size, checkpoint)
        limits = ("max_batch_size", "max_seq_len", "max_beam_width")
        for name in ("tensor_parallel", "pipeline_parallel", *limits):
            asked, built = getattr(options, name), getattr(engine, name)
            if asked and (asked > built if name.startswith("max_") else asked != built):
                raise SetupError(
                    f"--{name.replace('_', '-')} is {asked}, but the engine in {engine_dir} was "
                    f"built for {built}. Leave the flag out, or build the engine again."
                )

    def configure(
        self, checkpoint: Checkpoint, engine_dir: Path | None, settings: ModelSettings
    ) -> dict[str, Any]:
        engine = _read_engine(engine_dir)
        # Making the file also refuses a tokenizer that the engine's grammars would misread.
        tokenizer_info = build_tokenizer_info(checkpoint)
        return {
            "tokenizer_info": tokenizer_info if self.triton_backend else None,
            "normalizes_logprobs": False,
            "tensor_parallel": engine.tensor_parallel,
            "pipeline_parallel": engine.pipeline_parallel,
            "max_batch_size": settings.max_batch_size or engine.max_batch_size,
            "max_seq_len": settings.max_seq_len or engine.max_seq_len,
            "max_num_tokens": engine.max_num_tokens,
            "max_beam_width": settings.max_beam_width or engine.max_beam_width,
            "prefix_cache": self._choose_prefix_cache(engine, settings.prefix_cache),
        }

    def find_prompt_limit(self, deployment: Deployment) -> int:
        return min(_read_engine(deployment.engine_dir).max_prompt_len, deployment.max_seq_len - 1)

    def count_ranks(self, request: LaunchRequest) -> int:
        if request.engine_dir:
            return EngineConfig.read(request.engine_dir).world_size
        return super().count_ranks(request)

    def list_checks(self, request: LaunchRequest) -> dict[str, Check]:
        return {
            "TensorRT-LLM": lambda: self._check_release(request),
            "xgrammar": lambda: checks.check_xgrammar(request),
            "Engine": lambda: checks.check_engine(request),
            "GPUs": lambda: checks.check_gpus(request, self.count_ranks(request)),
        }

    def _choose_prefix_cache(self, engine: EngineConfig, asked: bool | None) -> bool:
        if engine.can_reuse_kv_cache or asked is False:
            return asked is not False
        obstacle = (
            "KV cache reuse needs an engine built with --use_paged_context_fmha enable "
            "and without --gather_context_logits"
        )
        if asked:
            raise SetupError(f"--prefix-cache cannot be used: {obstacle}.")
        report(f"The prefix cache is off: {obstacle}.")
        return False

    def _check_release(self, request: LaunchRequest) -> str:
        # Triton's own backend holds a TensorRT-LLM, and runs an engine without the package.
        if self.triton_backend and request.engine_dir and not self.is_installed():
            return "no Python package, so the engine's version is not compared"
        return checks.check_engine_release(request)


class PythonBackend(EngineBackend):
    """TensorRT-LLM's executor bindings, in our own process."""

    options = EngineBackend.options | {"assume_trtllm_version"}
    launch = LaunchSettings(worker_models=("tensorrt_llm_bls",))

    def load_runtime(self, deployment: Deployment, tokenizer: "Tokenizer") -> "Runtime":
        from jackstay.backends.trtllm.executor import load

        return load(deployment, tokenizer)

    def _check_release(self, request: LaunchRequest) -> str:
        return checks.check_executor_release(request)


class CppBackend(EngineBackend):
    """Triton's C++ backend, as a model of its own that takes and gives token ids."""

    triton_backend = "tensorrtllm"

    def describe_token_model(self, deployment: Deployment) -> dict[str, Any]:
        engine = _read_engine(deployment.engine_dir)
        logits_type = "FP16" if engine.logits_dtype == "float16" else "FP32"
        windows = read_attention_windows(deployment.checkpoint_dir, engine.max_seq_len)
        return {"engine": engine, "logits_type": logits_type, "attention_windows": windows}

    def load_runtime(self, deployment: Deployment, tokenizer: "Tokenizer") -> "Runtime":
        from jackstay.backends.trtllm.cpp import load

        return load(deployment, tokenizer)

    def _choose_prefix_cache(self, engine: EngineConfig, asked: bool | None) -> bool:
        """Triton's backend takes no cache salt, and always matches the cache to the token."""
        if asked is None:
            report(
                "The prefix cache is off, since on cpp it cannot keep clients' prompts apart. "
                "--backend python can. If all clients trust each other, pass --prefix-cache."
            )
        return super()._choose_prefix_cache(engine, bool(asked))


def _read_engine(engine_dir: Path | None) -> EngineConfig:
    if engine_dir is None:
        raise SetupError("The cpp and python backends need an engine: run `jackstay build` first.")
    return EngineConfig.read(engine_dir)
