"""From a model's name, or a model repository, to a running server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from jackstay.backends import get_backend
from jackstay.backends.choice import CONTAINER_BACKEND
from jackstay.backends.prepare import prepare
from jackstay.backends.trtllm.checks import check_gpu_count
from jackstay.config import ModelSettings
from jackstay.errors import SetupError
from jackstay.launch.access import check_exposure
from jackstay.launch.checks import require
from jackstay.launch.needs import Needs
from jackstay.launch.network import resolve_ports
from jackstay.launch.options import ServerOptions
from jackstay.launch.plan import LaunchPlan
from jackstay.launch.repository import Repository
from jackstay.launch.supervisor import Server, running
from jackstay.launch.triton import Triton, list_triton_backends
from jackstay.launch.workspace import open_workspace, sweep_workspaces
from jackstay.models.progress import report
from jackstay.models.sources import find_hub_id
from jackstay.repository.render import write_repository


@contextmanager
def serving(model: str, settings: ModelSettings, options: ServerOptions) -> Iterator[Server]:
    # A build can take minutes, so what does not depend on it is checked before it too.
    _claim_address(options)
    Triton.find().check_python()
    if settings.world_size > 1 and get_backend(settings.backend or CONTAINER_BACKEND).needs_gpu:
        check_gpu_count(settings.world_size, options.num_nodes)
    with open_workspace() as workspace:
        deployment = prepare(model, settings, list_triton_backends())
        repository = workspace.folder / "model_repository"
        write_repository(deployment, repository)
        plan = plan_launch(repository, options)
        names = tuple(filter(None, [model, find_hub_id(model)]))
        report(f"Loading {deployment.model}")
        with running(replace(plan, model_names=names), workspace) as server:
            yield server


def plan_launch(
    path: Path, options: ServerOptions, world_size: int | None = None, program: str | None = None
) -> LaunchPlan:
    """Raises `SetupError` with every reason why this repository cannot be served here."""
    repository = Repository.read(path)
    if options.openai and not repository.deployment:
        raise SetupError("The OpenAI API needs a repository that `jackstay repo` wrote.")
    needs = Needs.of(repository, world_size, options.num_nodes)
    require(needs, program)
    options = _claim_address(options)
    triton = Triton.find(program)
    return LaunchPlan(
        repository.path,
        repository.deployment,
        triton,
        options,
        needs.world_size,
        repository.has_other_models,
        repository.lacks_tensors,
    )


def serve_plan(plan: LaunchPlan, announce: Callable[[str], None]) -> None:
    with open_workspace() as workspace, running(plan, workspace) as server:
        announce(server.summarize())
        server.watch()


def _claim_address(options: ServerOptions) -> ServerOptions:
    check_exposure(options)
    sweep_workspaces()
    return resolve_ports(options)
