"""What a launch starts: the command lines and environments of its processes."""

import math
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from jackstay.backends import get_backend
from jackstay.backends.base import NO_THREAD_POOLS, Backend, LaunchSettings
from jackstay.client.access import KEY_VARIABLES, read_api_keys
from jackstay.config import Deployment
from jackstay.frontends.gateway.config import GatewayConfig
from jackstay.frontends.triton.drain import DRAIN_FILE_VARIABLE
from jackstay.launch.access import admin_flags
from jackstay.launch.network import local_url
from jackstay.launch.options import ServerOptions, split_list
from jackstay.launch.triton import Triton, python_environment
from jackstay.launch.workspace import Workspace
from jackstay.types import TENANT, TOKEN_MODEL_NAME

GATEWAY_MODULE = "jackstay.frontends.gateway"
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
# Open MPI would bind each rank to one core, but rank 0 runs many threads and processes.
_NO_CORE_BINDING = {"OMPI_MCA_hwloc_base_binding_policy": "none"}
_ENV_ESCAPES = str.maketrans(
    {" ": r"\_", "\t": r"\t", "\n": r"\n", '"': r"\"", "$": r"\$", "\\": r"\\"}
)


@dataclass(frozen=True)
class LaunchPlan:
    repository: Path
    deployment: Deployment | None
    """None for a repository that jackstay did not write."""
    triton: Triton
    options: ServerOptions
    world_size: int
    has_other_models: bool = False
    lacks_tensors: bool = False
    """This and `has_other_models` are as `Repository` reports them."""
    model_names: tuple[str, ...] = ()
    """What OpenAI requests may call the model, beside the deployment's name for it."""
    worker_models: tuple[str, ...] = (TOKEN_MODEL_NAME,)
    """What ranks above 0 load, in a repository that jackstay did not write."""
    mpirun_flags: tuple[str, ...] = ()
    triton_flags: tuple[str, ...] = ()
    """Further flags for rank 0."""
    api_keys: list[str] = field(default_factory=read_api_keys, repr=False)

    @property
    def backend(self) -> Backend | None:
        return get_backend(self.deployment.backend) if self.deployment else None

    @property
    def launch(self) -> LaunchSettings:
        return self.backend.launch if self.backend else LaunchSettings()

    @property
    def uses_mpirun(self) -> bool:
        return self.launch.uses_mpirun(self.world_size, self.options.num_nodes)

    @property
    def internal_model(self) -> str | None:
        """The token-level model, which checks no guide, so that one bad request fails them all."""
        return TOKEN_MODEL_NAME if self.backend and self.backend.triton_backend else None

    @property
    def proxies_grpc(self) -> bool:
        """With no key to check and no model to hide, gRPC is spared the way through the gateway."""
        return bool(self.api_keys or self.internal_model)

    def url(self, scheme: str, port: int) -> str:
        return local_url(scheme, self.options.host, port)

    def triton_command(self, workspace: Workspace, backend_dir: Path | None) -> list[str]:
        name = workspace.name
        leader = [
            *self._rank_command(0, name, backend_dir),
            *self._listening_flags(workspace),
            *admin_flags(self.options),
            *self.triton_flags,
        ]
        if not self.uses_mpirun:
            return leader
        command = ["mpirun", "--allow-run-as-root", *self.mpirun_flags]
        command += [*self._node_flags(), "-n", "1", *self._wrap(leader)]
        for rank in range(1, self.world_size):
            worker = [*self._rank_command(rank, name, backend_dir), *self._worker_flags()]
            command += [":", "-n", "1", *self._wrap(worker)]
        return command

    def triton_environment(self, workspace: Workspace) -> dict[str, str]:
        env = self.triton.environment() | {DRAIN_FILE_VARIABLE: str(workspace.drain_file)}
        for name in KEY_VARIABLES:
            env.pop(name, None)
        env = {**self.launch.environment, **env}
        if self.uses_mpirun:
            env = _NO_CORE_BINDING | env
        return env | _STAY_LOCAL if self.deployment else env

    def gateway_command(self, workspace: Workspace) -> list[str]:
        """Python ignores the -X option, which shows whose process this is."""
        options = self.options
        config = GatewayConfig(
            host=options.host,
            http_port=options.http_port,
            metrics_port=options.metrics_port,
            openai_port=options.openai_port if options.openai else None,
            grpc_port=options.grpc_port if self.proxies_grpc else None,
            triton_grpc_address=(
                # Triton adds the port even to a socket's path.
                f"unix:{workspace.grpc_socket}:{options.grpc_port}"
                if self.proxies_grpc
                else self.url("grpc", options.grpc_port).removeprefix("grpc://")
            ),
            triton_http_socket=workspace.http_socket,
            triton_metrics_socket=workspace.metrics_socket,
            drain_file=workspace.drain_file,
            model_names=(self.deployment.model, *self.model_names) if self.deployment else (),
            internal_model=self.internal_model,
            allowed_hosts=tuple(split_list(options.allowed_hosts)),
            allowed_origins=tuple(split_list(options.allowed_origins)),
            max_body_bytes=options.max_body_mib << 20,
        )
        python = [sys.executable, "-X", workspace.name, "-P"]
        return [*python, "-m", GATEWAY_MODULE, config.model_dump_json()]

    def gateway_environment(self) -> dict[str, str]:
        return NO_THREAD_POOLS | python_environment() | _STAY_LOCAL

    def _rank_command(self, rank: int, name: str, backend_dir: Path | None) -> list[str]:
        """`name` is unique to this server; its shared memory regions start with it."""
        command = [
            str(self.triton.program),
            f"--id={name}",
            f"--model-repository={self.repository}",
            f"--log-info={str(self.options.verbose).lower()}",
            # Triton hangs once this timeout has passed, so the supervisor's own must pass first.
            f"--exit-timeout-secs={math.ceil(self.options.drain_timeout_s) + 10}",
            f"--backend-config=python,shm-region-prefix-name={name}_{rank}_",
        ]
        # Our models can complete their configs, but that starts each one's process twice.
        if not self.lacks_tensors:
            command.append("--disable-auto-complete-config")
        if backend_dir:
            command.append(f"--backend-directory={backend_dir}")
        if self.deployment:
            num_bytes = SHARED_MEMORY_MIB << 20
            command.append(f"--backend-config=python,shm-default-byte-size={num_bytes}")
        return [*command, *self.launch.triton_flags]

    def _listening_flags(self, workspace: Workspace) -> list[str]:
        host = self.options.host
        flags = [
            f"--http-address=unix:{workspace.http_socket}",
            f"--metrics-address=unix:{workspace.metrics_socket}",
            f"--grpc-port={self.options.grpc_port}",
        ]
        if not self.proxies_grpc:
            return [*flags, f"--grpc-address={f'[{host}]' if ':' in host else host}"]
        return [
            *flags,
            f"--grpc-address=unix:{workspace.grpc_socket}",
            f"--grpc-header-forward-pattern=^{TENANT}$",
        ]

    def _worker_flags(self) -> list[str]:
        models = self.launch.worker_models or self.worker_models
        return [
            "--model-control-mode=explicit",
            *(f"--load-model={model}" for model in models),
            *(f"--allow-{endpoint}=false" for endpoint in ("http", "grpc", "metrics")),
        ]

    def _wrap(self, command: list[str]) -> list[str]:
        """Older `trtllm-llmapi-launch` scripts split their command again, and expand patterns."""
        if not (wrapper := self.launch.multi_node_wrapper):
            return command
        if not any(re.search(r"[\s*?[]", word) for word in command):
            return [wrapper, *command]
        # One word without white space, which `env -S` turns back into the command.
        words = (f'"{word.translate(_ENV_ESCAPES)}"' for word in command)
        return [wrapper, "env", "-S" + r"\_".join(words)]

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
