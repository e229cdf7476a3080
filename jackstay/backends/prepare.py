"""From the flags that `repo`, `serve` and `export` share to a `Deployment`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jackstay.backends.build_plan import refuse_options
from jackstay.backends.builds import Build, build, fetch_configs
from jackstay.backends.choice import choose_backend, is_cpu_engine
from jackstay.backends.openvino.stored_engine import DESCRIPTION_FILE, read_engine
from jackstay.backends.shape import shape_as_asked, shape_of_engine
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.tokenizer_info import build_tokenizer_info
from jackstay.config import (
    Backend,
    BuildOptions,
    CpuOptions,
    Deployment,
    GpuOptions,
    Limits,
    to_flags,
)
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint

_PADDING = 512
"""A converter may round a vocabulary up to a multiple of as many tokens."""


class ModelSettings(BuildOptions):
    engine_dir: Path | None = None
    """An engine that is already built. It is used in place; MODEL gives the tokenizer."""
    prefix_cache: bool | None = None
    """Reuse the KV cache between prompts that begin alike. Default: on where the engine can."""
    limits: Annotated[Limits, Parameter(name="*", group="Limits")] = Limits()
    cpu: Annotated[CpuOptions, Parameter(name="*", group="CPU backend")] = CpuOptions()
    gpu: Annotated[GpuOptions, Parameter(name="*", group="GPU backends")] = GpuOptions()

    def to_flags(self) -> list[str]:
        return to_flags(self)


def prepare(model: str | Path, settings: ModelSettings) -> Deployment:
    """Choose the backend, and build or adopt what it loads."""
    checkpoint = fetch_configs(model, settings)
    backend = choose_backend(checkpoint, settings, settings.engine_dir)
    refuse_foreign_flags(backend, settings)
    if settings.engine_dir:
        built = _adopt(settings.engine_dir.expanduser().resolve(), checkpoint, backend, settings)
    else:
        built = build(model, settings.model_copy(update={"backend": backend}))
    if built.engine_dir and backend != "cpu":
        shape = shape_of_engine(built.engine_dir, settings, settings.prefix_cache)
    else:
        shape = shape_as_asked(checkpoint, settings, settings.prefix_cache)
    return Deployment(
        model=checkpoint.name,
        backend=backend,
        checkpoint_dir=built.checkpoint.folder,
        engine_dir=built.engine_dir,
        tokenizer_info=built.tokenizer_info if backend == "cpp" else None,
        trust_remote_code=settings.trust_remote_code,
        limits=settings.limits,
        cpu=settings.cpu,
        gpu=settings.gpu,
        **shape,
    )


def refuse_foreign_flags(backend: Backend, settings: ModelSettings) -> None:
    if flags := to_flags(settings.gpu if backend == "cpu" else settings.cpu):
        raise SetupError(f"{flags[0].partition('=')[0]} is not for the {backend} backend.")
    if settings.gpu.grammar_engine != "xgrammar" and backend != "pytorch":
        raise SetupError("Engines have only xgrammar. For llguidance, use --backend pytorch.")


def _adopt(
    engine_dir: Path, checkpoint: Checkpoint, backend: Backend, settings: ModelSettings
) -> Build:
    if backend == "pytorch":
        raise SetupError("The pytorch backend takes no --engine-dir. Use --backend cpp or python.")
    fixed = ["dtype", "quantization", "calibration_dataset", "max_num_tokens"]
    refuse_options(settings, fixed, "the engine in --engine-dir is already built")
    if backend == "cpu":
        refuse_options(settings, ["tensor_parallel", "pipeline_parallel"], "it is for GPU backends")
        if not is_cpu_engine(engine_dir):
            raise SetupError(f"{engine_dir} holds no CPU engine: {DESCRIPTION_FILE} is missing.")
        _check_vocabulary(len(read_engine(engine_dir)[1]["embeddings"]), checkpoint)
        return Build(backend, checkpoint, engine_dir)
    engine = EngineConfig.read(engine_dir)
    engine.check_servable(engine_dir)
    _check_vocabulary(engine.vocab_size, checkpoint)
    return Build(backend, checkpoint, engine_dir, build_tokenizer_info(checkpoint))


def _check_vocabulary(engine_size: int, checkpoint: Checkpoint) -> None:
    size = checkpoint.text_config.get("vocab_size")
    if size and not size <= engine_size <= -(-size // _PADDING) * _PADDING:
        raise SetupError(
            f"The engine in --engine-dir has {engine_size} tokens, and {checkpoint.name} has "
            f"{size}. Name the model from which the engine was built."
        )
