"""From a model's name to a running server."""

from collections.abc import Iterator
from contextlib import contextmanager

from jackstay.build.progress import report
from jackstay.build.sources import find_hub_id
from jackstay.client.access import read_api_key
from jackstay.launch.access import check_exposure
from jackstay.launch.network import resolve_ports
from jackstay.launch.options import ServerOptions
from jackstay.launch.plan import Plan
from jackstay.launch.supervisor import Server, running
from jackstay.launch.triton import Triton
from jackstay.launch.workspace import open_workspace
from jackstay.repository.prepare import ModelSettings, prepare
from jackstay.repository.render import write_repository


@contextmanager
def serving(model: str, settings: ModelSettings, options: ServerOptions) -> Iterator[Server]:
    # A build can take minutes, so what does not depend on it is checked first.
    check_exposure(options, read_api_key())
    options = resolve_ports(options)
    triton = Triton.find()
    with open_workspace() as workspace:
        deployment = prepare(model, settings)
        repository = workspace.folder / "model_repository"
        write_repository(deployment, repository)
        names = tuple(filter(None, [model, find_hub_id(model)]))
        plan = Plan(repository, deployment, triton, options, deployment.world_size, names)
        report(f"Loading {deployment.model}")
        with running(plan, workspace) as server:
            yield server
