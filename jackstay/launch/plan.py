"""What a launch starts: the command lines and environments of its processes."""

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from jackstay.backends import get_backend
from jackstay.backends.base import NO_THREAD_POOLS, Backend, LaunchSettings
from jackstay.config import Deployment
from jackstay.launch.access import access_flags
from jackstay.launch.network import local_url
from jackstay.launch.options import ServerOptions
from jackstay.launch.triton import Triton, python_environment

SHARED_MEMORY_MIB = 16
"""What each of our two Python models takes at first. It grows with the requests in flight."""

_STAY_LOCAL = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "TRTLLM_NO_USAGE_STATS": "1",
    # The only peer of our processes is Triton on this machine, whatever address that listens on.
    "no_proxy": "*",
    "no_grpc_proxy": "*",
}
# Open MPI would bind each rank to one core, and rank 0 is many threads and processes.
_NO_CORE_BINDING = {"OMPI_MCA_hwloc_base_binding_policy": "none"}


@dataclass(frozen=True)
class Plan:
    repository: Path
    deployment: Deployment | None
    """None for a repository that jackstay did not write."""
    triton: Triton
    options: ServerOptions
    world_size: int
    model_names: tuple[str, ...] = ()
    """What OpenAI requests may call the model, beside the deployment's name for it."""
    worker_models: tuple[str, ...] = ("tensorrt_llm",)
    """What ranks above 0 load, in a repository that jackstay did not write."""
    mpirun_flags: tuple[str, ...] = ()
    triton_flags: tuple[str, ...] = ()
    """Further flags for rank 0."""

    @property
    def backend(self) -> Backend | None:
        return get_backend(self.deployment.backend) if self.deployment else None

    @property
    def launch(self) -> LaunchSettings:
        return self.backend.launch if self.backend else LaunchSettings()

    @property
    def uses_mpirun(self) -> bool:
        return self.launch.uses_mpirun(self.world_size, self.options.num_nodes)

    def url(self, scheme: str, port: int) -> str:
        return local_url(scheme, self.options.host, port)

    def triton_command(self, name: str, backend_dir: Path | None, api_key: str | None) -> list[str]:
        """`name` is unique to this server; its shared memory regions start with it."""
        leader = [
            *self._rank_command(0, name, backend_dir),
            *self._listening_flags(),
            *access_flags(self.options, api_key),
            *self.triton_flags,
        ]
        if not self.uses_mpirun:
            return leader
        wrapper = list(filter(None, [self.launch.multi_node_wrapper]))
        command = ["mpirun", "--allow-run-as-root", *self.mpirun_flags]
        command += [*self._node_flags(), "-n", "1", *wrapper, *leader]
        for rank in range(1, self.world_size):
            worker = [*self._rank_command(rank, name, backend_dir), *self._worker_flags()]
            command += [":", "-n", "1", *wrapper, *worker]
        return command

    def triton_environment(self, drain_file: Path) -> dict[str, str]:
        """Once `drain_file` exists, our model turns new requests away."""
        env = self.triton.environment() | {"JACKSTAY_DRAIN_FILE": str(drain_file)}
        if key_file := env.get("JACKSTAY_API_KEY_FILE"):
            env["JACKSTAY_API_KEY_FILE"] = str(Path(key_file).absolute())
        env = {**self.launch.environment, **env}
        if self.uses_mpirun:
            env = _NO_CORE_BINDING | env
        return env | _STAY_LOCAL if self.deployment else env

    def openai_command(self, name: str) -> list[str]:
        """Python ignores the -X option, which shows whose process this is."""
        assert self.deployment
        models = dict.fromkeys([self.deployment.model, *self.model_names])
        return [
            *(sys.executable, "-X", name, "-P", "-m", "jackstay.frontends.openai"),
            f"--host={self.options.host}",
            f"--port={self.options.openai_port}",
            f"--triton-url={self.url('grpc', self.options.grpc_port)}",
            *(f"--model={model}" for model in models),
        ]

    def openai_environment(self) -> dict[str, str]:
        return NO_THREAD_POOLS | python_environment() | _STAY_LOCAL

    def _rank_command(self, rank: int, name: str, backend_dir: Path | None) -> list[str]:
        command = [
            str(self.triton.program),
            f"--id={name}",
            f"--model-repository={self.repository}",
            "--disable-auto-complete-config",
            f"--log-info={str(self.options.verbose).lower()}",
            # Past this Triton hangs on its way out, so the supervisor's limit has to come first.
            f"--exit-timeout-secs={math.ceil(self.options.drain_timeout_s) + 10}",
            f"--backend-config=python,shm-region-prefix-name={name}_{rank}_",
        ]
        if backend_dir:
            command.append(f"--backend-directory={backend_dir}")
        if self.deployment:
            num_bytes = SHARED_MEMORY_MIB << 20
            command.append(f"--backend-config=python,shm-default-byte-size={num_bytes}")
        return [*command, *self.launch.triton_flags]

    def _listening_flags(self) -> list[str]:
        options = self.options
        is_ipv6 = ":" in options.host
        http_address = f"ipv6:{options.host}" if is_ipv6 else options.host
        return [
            f"--http-address={http_address}",
            f"--http-port={options.http_port}",
            f"--grpc-address={f'[{options.host}]' if is_ipv6 else options.host}",
            f"--grpc-port={options.grpc_port}",
            f"--metrics-address={http_address}",
            f"--metrics-port={options.metrics_port}",
        ]

    def _worker_flags(self) -> list[str]:
        models = self.launch.worker_models or self.worker_models
        return [
            "--model-control-mode=explicit",
            *(f"--load-model={model}" for model in models),
            *(f"--allow-{endpoint}=false" for endpoint in ("http", "grpc", "metrics")),
        ]

    def _node_flags(self) -> list[str]:
        if not (nodes := self.options.node_names):
            return []
        hosts = ",".join(f"{node}:{self.world_size // len(nodes)}" for node in nodes)
        libraries = ["LD_LIBRARY_PATH"] * ("LD_LIBRARY_PATH" in os.environ)
        passed = ";".join(["PATH", "PYTHONPATH", *libraries, *_STAY_LOCAL])
        return [
            *("--host", hosts),
            *("--mca", "mca_base_env_list", passed),
            # Else Open MPI cuts a name at its first dot.
            *("--mca", "orte_keep_fqdn_hostnames", "true"),
        ]
