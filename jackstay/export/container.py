"""One server in a container, described once for Docker, Compose and Kubernetes."""

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePosixPath

from jackstay.backends import get_backend
from jackstay.backends.base import Backend, LaunchRequest
from jackstay.backends.building import fetch_configs
from jackstay.backends.choice import CONTAINER_BACKEND
from jackstay.backends.gpus import visible_gpus
from jackstay.backends.openvino.architecture import runs_on_openvino
from jackstay.backends.options import refuse_tensorrt_options
from jackstay.backends.prepare import adopt_engine
from jackstay.config import BackendName, ModelSettings, to_flags
from jackstay.errors import SetupError, UnavailableError
from jackstay.export.options import ExportOptions
from jackstay.launch.network import flag_name
from jackstay.launch.options import ServerOptions
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.hub import HubAccessError
from jackstay.models.progress import report
from jackstay.models.sources import find_hub_id

CACHE_DIR = PurePosixPath("/cache")
CPU_USER_ID = 1000


@dataclass(frozen=True)
class Container:
    name: str
    image: str
    command: list[str]
    settings: ModelSettings
    server: ServerOptions
    export: ExportOptions
    num_gpus: int
    """On each node. 0 for the cpu backend."""
    local_folders: dict[PurePosixPath, Path]
    """Folders of this machine that the command names, by their path in the container."""

    @property
    def stop_timeout_s(self) -> int:
        return round(self.server.drain_timeout_s) + 15

    @property
    def shared_memory_mib(self) -> int:
        return 2048 if self.num_gpus else 512

    @property
    def readiness(self) -> tuple[str, str]:
        """The port's name and the path of the readiness probe. Both depend on Triton's state."""
        if self.server.openai:
            return "openai_port", "/health/ready"
        return "http_port", "/v2/health/ready"


def describe_container(
    model: str, settings: ModelSettings, server: ServerOptions, export: ExportOptions
) -> Container:
    _check_options(server, export)
    checkpoint = _fetch_as_container(model, settings)
    backend_name = settings.backend or _choose_backend(checkpoint, settings, export)
    backend = get_backend(backend_name or CONTAINER_BACKEND)
    backend.check_runtime_options(settings)
    num_gpus = _count_gpus(backend, settings, export.num_nodes)
    if checkpoint and settings.engine_dir:
        adopt_engine(backend, settings.engine_dir, checkpoint, settings)
    elif checkpoint:
        backend.check_model(checkpoint, settings)
    folders: dict[PurePosixPath, Path] = {}

    def mount(kind: str, folder: str | Path) -> str:
        source = Path(folder).expanduser().resolve()
        folders[target := CACHE_DIR / kind / source.name] = source
        return str(target)

    moved: dict[str, str | None] = {"backend": backend_name}
    if settings.engine_dir:
        moved["engine_dir"] = mount("engines", settings.engine_dir)
    if settings.calibration_dataset and Path(settings.calibration_dataset).is_dir():
        moved["calibration_dataset"] = mount("datasets", settings.calibration_dataset)
    model = model if find_hub_id(model) else mount("models", model)
    flags = to_flags(settings.model_copy(update=moved))
    flags += to_flags(server.model_copy(update={"host": "0.0.0.0"}))
    name = export.name or _name_after(model)
    return Container(
        name=name,
        image=export.image or f"{name}:{metadata.version('jackstay')}",
        command=["jackstay", "serve", model, *flags],
        settings=settings,
        server=server,
        export=export,
        num_gpus=num_gpus,
        local_folders=folders,
    )


def _check_options(server: ServerOptions, export: ExportOptions) -> None:
    if server.nodes:
        raise SetupError("Kubernetes names the nodes. Pass --num-nodes in place of --nodes.")
    for name, port in server.ports.items():
        if port == 0 or list(server.ports.values()).count(port) > 1:
            raise SetupError(f"{flag_name(name)} needs a fixed port of its own, not {port}.")
    if export.min_replicas > export.max_replicas:
        raise SetupError(f"--min-replicas is above --max-replicas, {export.max_replicas}.")


def _fetch_as_container(model: str, settings: ModelSettings) -> Checkpoint | None:
    """The configs that the container will find, or None if they cannot be had here."""
    try:
        checkpoint = fetch_configs(model, settings)
    except (UnavailableError, HubAccessError) as obstacle:
        # The container may have the network or the token that this machine lacks.
        report(f"Warning: the flags were not checked against the model. {obstacle}")
        return None
    adapter = checkpoint.adapter
    if adapter and not checkpoint.hub_id and checkpoint.folder != adapter.folder:
        raise SetupError(
            f"The container would not have {checkpoint.folder}, the adapter's base model. "
            "Copy the adapter's files into that folder, and export it."
        )
    return checkpoint


def _choose_backend(
    checkpoint: Checkpoint | None, settings: ModelSettings, export: ExportOptions
) -> BackendName | None:
    """None leaves the choice among the GPU backends to the container, which knows the model."""
    if export.num_nodes > 1:
        report("Backend: pytorch, because the model spans nodes")
        return "pytorch"
    if settings.engine_dir:
        is_for_gpus = not get_backend("cpu").recognizes_engine(settings.engine_dir.expanduser())
    else:
        is_for_gpus = settings.world_size > 1 or bool(visible_gpus())
    if is_for_gpus:
        report("Backend: the first that NVIDIA's container can run the model on")
        return None
    name: BackendName = (
        "transformers" if checkpoint and not runs_on_openvino(checkpoint.config) else "cpu"
    )
    report(f"Backend: {name}, because nothing here points to a GPU. For GPUs, pass --backend.")
    return name


def _count_gpus(backend: Backend, settings: ModelSettings, num_nodes: int) -> int:
    if num_nodes > 1 and not backend.launch.multi_node_wrapper:
        raise SetupError("--num-nodes needs --backend pytorch.")
    if not backend.needs_gpu:
        refuse_tensorrt_options(settings)
        if settings.cpu.device not in (None, "cpu"):
            raise SetupError(
                f"The exported image has torch for CPUs only, not for {settings.cpu.device}. "
                "For GPUs, export with --backend pytorch."
            )
        return 0
    engine_dir = settings.engine_dir and settings.engine_dir.expanduser()
    request = LaunchRequest(engine_dir=engine_dir, asked_world_size=settings.world_size)
    world_size = backend.count_ranks(request)
    if world_size % num_nodes:
        raise SetupError(
            f"{world_size} rank(s) cannot be split over {num_nodes} nodes. "
            "Set --tensor-parallel and --pipeline-parallel: their product is the number of GPUs."
        )
    return world_size // num_nodes


def _name_after(model: str) -> str:
    words = re.findall(r"[a-z0-9]+", PurePosixPath(model).name.lower())
    return "-".join(["jackstay", *words])[:40].rstrip("-")
