"""What a launch asks of its machine."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jackstay.backends.choice import is_cpu_engine
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.config import Backend, Deployment
from jackstay.launch.repository import Repository, parameter
from jackstay.launch.triton import has_backend


@dataclass(frozen=True)
class Needs:
    """A field that is None is not known, and is not checked."""

    backend: Backend | None = None
    deployment: Deployment | None = None
    engine_dir: Path | None = None
    """Of a TensorRT engine."""
    triton_backends: frozenset[str] = frozenset()
    asked_world_size: int | None = None
    num_nodes: int = 1
    max_batch_size: int | None = None
    reuses_kv_cache: bool = False

    @classmethod
    def of(
        cls, repository: Repository, world_size: int | None = None, num_nodes: int = 1
    ) -> "Needs":
        backend: Backend | None = None
        engine_dir, max_batch_size, reuses_kv_cache = None, None, False
        if deployment := repository.deployment:
            backend, max_batch_size = deployment.backend, deployment.max_batch_size
            engine_dir = deployment.engine_dir if backend != "cpu" else None
            reuses_kv_cache = deployment.prefix_cache
        if config := repository.engine_config:
            backend = backend or ("cpp" if config.backend == "tensorrtllm" else "python")
            engine_dir = Path(parameter(config, "gpt_model_path"))
            max_batch_size = config.max_batch_size
            reuses_kv_cache = parameter(config, "enable_kv_cache_reuse").lower() in ("true", "1")
        return cls(
            backend=backend,
            deployment=deployment,
            engine_dir=engine_dir,
            triton_backends=frozenset(c.backend for c in repository.configs if c.backend),
            asked_world_size=world_size,
            num_nodes=num_nodes,
            max_batch_size=max_batch_size,
            reuses_kv_cache=reuses_kv_cache,
        )

    @classmethod
    def of_machine(cls, backend: Backend | None, engine_dir: Path | None) -> "Needs":
        if engine_dir and is_cpu_engine(engine_dir):
            return cls(backend or "cpu")
        return cls(backend or _likely_backend(engine_dir), engine_dir=engine_dir)

    @cached_property
    def engine(self) -> EngineConfig | None:
        return EngineConfig.read(self.engine_dir) if self.engine_dir else None

    @property
    def world_size(self) -> int:
        source = self.engine or self.deployment
        return source.world_size if source else self.asked_world_size or 1

    @property
    def is_foreign(self) -> bool:
        """A repository that jackstay did not write runs none of its code."""
        return bool(self.triton_backends) and not self.deployment

    @property
    def uses_gpu(self) -> bool:
        return self.backend not in (None, "cpu")


def _likely_backend(engine_dir: Path | None) -> Backend:
    """The first backend that this machine offers, before any model has had its say."""
    if not engine_dir:
        if not machine.visible_gpus():
            return "cpu"
        version = machine.tensorrt_llm_version()
        if not (version and machine.has_engines(version)):
            return "pytorch"
    return "cpp" if has_backend("tensorrtllm") else "python"
