"""What the rest of jackstay knows of a backend.

The defaults describe the simplest kind: it loads a checkpoint as it is, in one process. Creating a
backend imports none of the libraries that it runs on, so it can be asked on any machine.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jackstay.backends.memory import describe_memory
from jackstay.backends.options import choose_seq_len, refuse_options
from jackstay.config import DEFAULT_BATCH_SIZE, BackendName, BuildOptions, Deployment, ModelSettings
from jackstay.errors import SetupError
from jackstay.extras import require_packages
from jackstay.models.cache import Recipe
from jackstay.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from jackstay.core.runtime import Runtime
    from jackstay.guides.translation import GrammarEngine
    from jackstay.models.tokenizer import Tokenizer

# On a CPU every core belongs to the model. Other libraries' thread pools would only spin beside it.
NO_THREAD_POOLS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

Check = Callable[[], str | None]
"""Returns what it found, or None if it does not apply. It raises `SetupError` with the fix."""


@dataclass(frozen=True)
class BuildPlan:
    """How an engine will be built, worked out from a model's configs alone."""

    recipe: Recipe
    steps: list[str]
    """In words, for a dry run."""
    make: Callable[[Path, Path], None]
    """Does the steps, given an output folder and a scratch folder."""
    preflight: Callable[[], None] = lambda: None
    """The last chance to refuse, just before the weights are downloaded."""
    obstacle: str | None = None
    """Why this machine can only describe the build."""


@dataclass(frozen=True)
class LaunchSettings:
    """What a backend adds to the start of Triton."""

    triton_flags: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    """Defaults, which the user's own variables override."""
    worker_models: tuple[str, ...] = ()
    """The models that ranks above 0 load. Empty leaves that to the launcher."""
    spawns_workers: bool = False
    """On one machine it starts its own ranks, without mpirun."""
    multi_node_wrapper: str | None = None
    """The program that starts each rank across machines. None if it runs on only one."""

    def uses_mpirun(self, world_size: int, num_nodes: int) -> bool:
        return world_size > 1 and (num_nodes > 1 or not self.spawns_workers)


@dataclass(frozen=True, kw_only=True)
class LaunchRequest:
    """What a user is about to start. A field that is None is not known, and is not checked."""

    deployment: Deployment | None = None
    engine_dir: Path | None = None
    asked_world_size: int | None = None
    num_nodes: int = 1
    max_batch_size: int | None = None
    reuses_kv_cache: bool = False
    is_foreign: bool = False
    """A repository that jackstay did not write, which runs none of its code."""


class Backend(ABC):
    options: frozenset[str] = frozenset()
    """The fields of `ModelSettings.cpu` and `.gpu` that it takes. The others are refused."""
    packages: tuple[str, ...] = ()
    """The optional packages that it imports."""
    extra: str
    """The smallest extra of jackstay that holds them."""
    needs_gpu = False
    takes_grammar_text = False
    """It compiles a guide's grammar itself, where our own runtimes take ready masks."""
    triton_backend: str | None = None
    """The backend of Triton's that runs the model, if it does not run in our process."""
    launch = LaunchSettings()

    def __init__(self, name: BackendName) -> None:
        self.name = name

    # Choosing it

    @abstractmethod
    def claim(self, checkpoint: Checkpoint | None) -> str | None:
        """Why it should run this model here (None: any model), or None to let the next one."""

    def recognizes_engine(self, engine_dir: Path) -> bool:
        return False

    # Its options

    def check_runtime_options(self, settings: ModelSettings) -> None:
        for group in (settings.cpu, settings.gpu):
            foreign = [name for name in type(group).model_fields if name not in self.options]
            refuse_options(group, foreign, f"it is not for the {self.name} backend")

    def check_model(self, checkpoint: Checkpoint, options: BuildOptions) -> None:
        """Refuse a model, or build options, that it could run on no machine."""
        choose_seq_len(checkpoint, options)

    def list_grammar_engines(self, preferred: str) -> tuple["GrammarEngine", ...]:
        """Those that a server has, if it is started for this one ("auto": for the default)."""
        return ("llguidance", "xgrammar")

    # Its build

    def is_installed(self) -> bool:
        return all(map(find_spec, self.packages))

    def check_installed(self, checkpoint: Checkpoint) -> None:
        """Refuse a machine whose packages cannot build or run this model."""
        require_packages(self.packages, self.extra, f"The {self.name} backend")

    def plan_build(self, checkpoint: Checkpoint, options: BuildOptions) -> BuildPlan | None:
        """None if it needs no engine."""
        return None

    def describe_memory(self, checkpoint: Checkpoint, options: BuildOptions) -> Iterator[str]:
        return describe_memory(checkpoint, options)

    def check_engine(self, engine_dir: Path, checkpoint: Checkpoint, options: BuildOptions) -> None:
        """Refuse an engine from --engine-dir that it cannot serve as this model."""
        raise SetupError(f"The {self.name} backend loads a checkpoint, and takes no --engine-dir.")

    def configure(
        self, checkpoint: Checkpoint, engine_dir: Path | None, settings: ModelSettings
    ) -> dict[str, Any]:
        """The fields of its `Deployment` that depend on what was built."""
        return {
            "dtype": settings.dtype,
            "tensor_parallel": settings.tensor_parallel or 1,
            "pipeline_parallel": settings.pipeline_parallel or 1,
            "max_batch_size": settings.max_batch_size or DEFAULT_BATCH_SIZE,
            "max_seq_len": choose_seq_len(checkpoint, settings),
            "max_num_tokens": settings.max_num_tokens,
            "prefix_cache": settings.prefix_cache is not False,
        }

    # Its model repository and its launch

    def describe_token_model(self, deployment: Deployment) -> dict[str, Any] | None:
        """The values for the template of the model that `triton_backend` runs."""
        return None

    def find_prompt_limit(self, deployment: Deployment) -> int | None:
        """The longest prompt, where an engine may allow less than a sequence's length."""
        return None

    def count_ranks(self, request: LaunchRequest) -> int:
        if request.deployment:
            return request.deployment.world_size
        return request.asked_world_size or 1

    def list_checks(self, request: LaunchRequest) -> dict[str, Check]:
        """Its own lines of `jackstay doctor`, by subject. They also run before every launch."""
        return {}

    # Its runtime

    @abstractmethod
    def load_runtime(self, deployment: Deployment, tokenizer: "Tokenizer") -> "Runtime": ...
