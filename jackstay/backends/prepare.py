"""From a model's name and its settings to a `Deployment`, ready for `load_runtime`."""

from collections.abc import Collection
from pathlib import Path

from jackstay.backends.base import Backend
from jackstay.backends.building import Build, build, fetch_configs
from jackstay.backends.choice import choose_backend
from jackstay.backends.options import refuse_options
from jackstay.config import Deployment, ModelSettings
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint


def prepare(
    model: str | Path, settings: ModelSettings, triton_backends: Collection[str] | None = None
) -> Deployment:
    """Choose the backend, and build or adopt what it loads.

    Without `triton_backends` the model is to run in this process: a backend that needs Triton is
    then never chosen, and is refused if the settings name it.
    """
    checkpoint = fetch_configs(model, settings)
    backend = choose_backend(settings.backend, checkpoint, settings.engine_dir, triton_backends)
    backend.check_runtime_options(settings)
    if settings.engine_dir:
        built = adopt_engine(backend, settings.engine_dir, checkpoint, settings)
    else:
        built = build(backend, checkpoint, settings)
    return Deployment(
        model=checkpoint.name,
        backend=backend.name,
        checkpoint_dir=built.checkpoint.folder,
        engine_dir=built.engine_dir,
        trust_remote_code=settings.trust_remote_code,
        limits=settings.limits,
        cpu=settings.cpu,
        gpu=settings.gpu,
        **backend.configure(built.checkpoint, built.engine_dir, settings),
    )


def adopt_engine(
    backend: Backend, engine_dir: Path, checkpoint: Checkpoint, settings: ModelSettings
) -> Build:
    if checkpoint.adapter:
        raise SetupError(
            f"{checkpoint.name} has an adapter, which cannot be applied to the engine in "
            "--engine-dir. Leave that flag out, or name the model from which the engine was built."
        )
    engine_dir = engine_dir.expanduser().resolve()
    backend.check_engine(engine_dir, checkpoint, settings)
    fixed = ["dtype", "quantization", "calibration_dataset", "max_num_tokens"]
    refuse_options(settings, fixed, "the engine in --engine-dir is already built")
    return Build(checkpoint, engine_dir)
