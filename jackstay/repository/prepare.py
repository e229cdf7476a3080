"""From the flags that `repo`, `serve` and `export` share to a `Deployment`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel

from jackstay.build.backends import choose_backend
from jackstay.build.checkpoint import Checkpoint
from jackstay.build.engine_config import EngineConfig
from jackstay.build.options import DEFAULT_BATCH_SIZE, BuildOptions
from jackstay.build.pipeline import Build, build, build_tokenizer_info, fetch_configs
from jackstay.build.plan import choose_seq_len, refuse_options
from jackstay.errors import SetupError
from jackstay.repository.settings import Deployment
from jackstay.runtimes.cpu.options import CpuOptions
from jackstay.runtimes.tensorrt.options import GpuOptions
from jackstay.server.limits import Limits


class ModelSettings(BuildOptions):
    engine_dir: Path | None = None
    """An engine that is already built. It is used in place; MODEL gives the tokenizer."""
    prefix_cache: bool | None = None
    """Reuse the KV cache between prompts that begin alike. Default: on where the engine can."""
    limits: Annotated[Limits, Parameter(name="*", group="Limits")] = Limits()
    cpu: Annotated[CpuOptions, Parameter(name="*", group="CPU backend")] = CpuOptions()
    gpu: Annotated[GpuOptions, Parameter(name="*", group="GPU backends")] = GpuOptions()

    def to_flags(self) -> list[str]:
        """The command line that gives these settings."""
        return list(_flags(self))


def prepare(model: str | Path, settings: ModelSettings) -> Deployment:
    """Choose the backend, and build or adopt what it loads."""
    checkpoint = fetch_configs(model, settings)
    backend = choose_backend(checkpoint, settings, settings.engine_dir)
    settings = settings.model_copy(update={"backend": backend})
    _refuse_foreign_flags(settings)
    built = _adopt(checkpoint, settings) if settings.engine_dir else build(model, settings)
    if built.engine_dir and backend != "cpu":
        shape = _shape_of_engine(built.engine_dir, checkpoint, settings)
    else:
        shape = _shape_as_asked(checkpoint, settings)
    return Deployment(
        model=checkpoint.name,
        backend=backend,
        checkpoint_dir=built.checkpoint.folder,
        engine_dir=built.engine_dir,
        tokenizer_info=built.tokenizer_info,
        trust_remote_code=settings.trust_remote_code,
        limits=settings.limits,
        cpu=settings.cpu,
        gpu=settings.gpu,
        **shape,
    )


def _refuse_foreign_flags(settings: ModelSettings) -> None:
    foreign = settings.gpu if settings.backend == "cpu" else settings.cpu
    if flag := next(_flags(foreign), None):
        raise SetupError(f"{flag.partition('=')[0]} is not for the {settings.backend} backend.")
    if settings.gpu.grammar_engine != "xgrammar" and settings.backend != "pytorch":
        raise SetupError("Engines have only xgrammar. For llguidance, use --backend pytorch.")


def _adopt(checkpoint: Checkpoint, settings: ModelSettings) -> Build:
    assert settings.engine_dir and settings.backend
    if settings.backend == "pytorch":
        raise SetupError("The pytorch backend loads no engine. Use --backend cpp or python.")
    refuse_options(
        settings,
        ["dtype", "quantization", "calibration_dataset"],
        "the engine in --engine-dir is already built",
    )
    engine_dir = settings.engine_dir.expanduser().resolve()
    if settings.backend == "cpu":
        if not (engine_dir / "engine.json").is_file():
            raise SetupError(f"{engine_dir} holds no engine of the cpu backend: no engine.json.")
        return Build("cpu", checkpoint, engine_dir)
    EngineConfig.read(engine_dir).check_servable(engine_dir)
    return Build(settings.backend, checkpoint, engine_dir, build_tokenizer_info(checkpoint))


def _shape_as_asked(checkpoint: Checkpoint, settings: ModelSettings) -> dict[str, Any]:
    return {
        "dtype": settings.dtype,
        "tensor_parallel": settings.tensor_parallel or 1,
        "pipeline_parallel": settings.pipeline_parallel or 1,
        "max_batch_size": settings.max_batch_size or DEFAULT_BATCH_SIZE,
        "max_seq_len": choose_seq_len(checkpoint, settings),
        "max_num_tokens": settings.max_num_tokens,
        "prefix_cache": settings.prefix_cache is not False,
    }


def _shape_of_engine(
    engine_dir: Path, checkpoint: Checkpoint, settings: ModelSettings
) -> dict[str, Any]:
    engine = EngineConfig.read(engine_dir)
    shape = {}
    for name in ("tensor_parallel", "pipeline_parallel", "max_batch_size", "max_seq_len"):
        shape[name] = getattr(settings, name) or getattr(engine, name)
    return shape | {
        "prefix_cache": engine.can_reuse_kv_cache and settings.prefix_cache is not False
    }


def _flags(options: BaseModel) -> Iterator[str]:
    for name, field in type(options).model_fields.items():
        value, flag = getattr(options, name), name.replace("_", "-")
        if isinstance(value, BaseModel):
            yield from _flags(value)
        elif value != field.default:
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            else:
                yield f"--{flag}={value}"
