"""What the server's benchmarks share: a server of their own on loopback, and its vital signs."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from jackstay.backends.prepare import ModelSettings, prepare
from jackstay.client.transports import Transport
from jackstay.config import Deployment
from jackstay.launch.network import resolve_ports
from jackstay.launch.options import ServerOptions
from jackstay.launch.plan import GATEWAY_MODULE, LaunchPlan
from jackstay.launch.supervisor import running
from jackstay.launch.triton import STUB, Triton
from jackstay.launch.workspace import open_workspace
from jackstay.repository.render import write_repository
from jackstay.types import Request

_SAMPLE = re.compile(r'^jackstay_(\w+)\{model="[^"]*"(?:,reason="(\w+)")?\} (\S+)$', re.MULTILINE)
_HTTP = httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@dataclass
class LocalServer:
    http_url: str
    grpc_url: str
    metrics_url: str
    openai_url: str
    triton: psutil.Process
    gateway: psutil.Process

    def read_cpu_s(self) -> float:
        """Processor time of Triton, its models and the gateway so far."""
        return self._sum(lambda process: sum(process.cpu_times()[:2]))

    def read_memory_mib(self) -> float:
        return self._sum(lambda process: process.memory_full_info().pss) / 2**20

    def _sum(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in (self.gateway, self.triton, *self.triton.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):  # Compile workers come and go.
                total += read(process)
        return total


def write_with_model(deployment: Deployment, repository: Path, model_class: str) -> None:
    """A repository in which another class, given as `module:name`, owns the runtime."""
    write_repository(deployment, repository)
    write_model_file(repository, "tensorrt_llm_bls", model_class)


def write_model_file(repository: Path, model_name: str, model_class: str) -> None:
    module, name = model_class.split(":")
    # What we render for any model also sets up the search path.
    preamble = (repository / "ensemble/1/model.py").read_text()
    path = repository / model_name / "1/model.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{preamble}from {module} import {name} as TritonPythonModel\n")


@contextmanager
def serve_repository(repository: Path, **settings: Any) -> Iterator[LocalServer]:
    """`settings` are fields of `ServerOptions`."""
    free_ports = dict.fromkeys(ServerOptions().ports, 0)
    options = resolve_ports(ServerOptions(**free_ports | settings))
    plan = LaunchPlan(repository, Deployment.read(repository), Triton.find(), options, world_size=1)
    earlier = set(psutil.Process().children(recursive=True))
    with open_workspace() as workspace, running(plan, workspace):
        started = set(psutil.Process().children(recursive=True)) - earlier
        yield LocalServer(
            plan.url("http", options.http_port),
            plan.url("grpc", options.grpc_port),
            plan.url("http", options.metrics_port) + "/metrics",
            plan.url("http", options.openai_port) + "/v1",
            next(process.parent() for process in started if process.name() == STUB),
            next(process for process in started if GATEWAY_MODULE in process.cmdline()),
        )


@contextmanager
def serve_model(model: str, settings: ModelSettings) -> Iterator[LocalServer]:
    with tempfile.TemporaryDirectory() as scratch:
        write_repository(prepare(model, settings), Path(scratch))
        with serve_repository(Path(scratch)) as server:
            yield server


async def read_text(transport: Transport, request: Request) -> str:
    async with aclosing(transport.send(request)) as responses:
        return "".join([piece.text_output async for pieces in responses for piece in pieces])


def read_metrics(url: str) -> dict[str, float]:
    """Our metrics without their prefix, and with any `reason` added to the name."""
    samples = _SAMPLE.findall(_HTTP.get(url).text)
    return {"_".join(filter(None, names)): float(value) for *names, value in samples}
