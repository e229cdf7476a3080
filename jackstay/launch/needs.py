"""What a launch asks of its machine."""

from dataclasses import dataclass
from pathlib import Path

from jackstay.backends import get_backend
from jackstay.backends.base import Backend, LaunchRequest, LaunchSettings
from jackstay.backends.choice import CONTAINER_BACKEND, find_backend
from jackstay.config import BackendName
from jackstay.launch.repository import Repository, parameter
from jackstay.launch.triton import list_triton_backends


@dataclass(frozen=True, kw_only=True)
class Needs(LaunchRequest):
    backend: Backend | None
    """None for a repository that holds neither our models nor a TensorRT engine."""
    triton_backends: frozenset[str]

    @classmethod
    def of(
        cls, repository: Repository, world_size: int | None = None, num_nodes: int = 1
    ) -> "Needs":
        name: BackendName | None = None
        engine_dir, max_batch_size, reuses_kv_cache = None, None, False
        if deployment := repository.deployment:
            name, engine_dir = deployment.backend, deployment.engine_dir
            max_batch_size, reuses_kv_cache = deployment.max_batch_size, deployment.prefix_cache
        if config := repository.engine_config:
            # NVIDIA's template runs an engine on either of two backends of Triton.
            name = name or ("cpp" if config.backend == "tensorrtllm" else "python")
            engine_dir = Path(parameter(config, "gpt_model_path"))
            max_batch_size = config.max_batch_size
            reuses_kv_cache = parameter(config, "enable_kv_cache_reuse").lower() in ("true", "1")
        return cls(
            backend=get_backend(name) if name else None,
            triton_backends=frozenset(c.backend for c in repository.configs if c.backend),
            deployment=deployment,
            engine_dir=engine_dir,
            asked_world_size=world_size,
            num_nodes=num_nodes,
            max_batch_size=max_batch_size,
            reuses_kv_cache=reuses_kv_cache,
            is_foreign=deployment is None,
        )

    @classmethod
    def of_machine(cls, name: BackendName | None, engine_dir: Path | None) -> "Needs":
        """For any model, on the named backend or on the first that this machine offers."""
        choice = None if name else find_backend(None, engine_dir, list_triton_backends())
        backend = choice.backend if choice else get_backend(name or CONTAINER_BACKEND)
        triton_backends = frozenset(filter(None, [backend.triton_backend]))
        return cls(backend=backend, triton_backends=triton_backends, engine_dir=engine_dir)

    @property
    def world_size(self) -> int:
        return self.backend.count_ranks(self) if self.backend else self.asked_world_size or 1

    @property
    def launch(self) -> LaunchSettings:
        return self.backend.launch if self.backend else LaunchSettings()
