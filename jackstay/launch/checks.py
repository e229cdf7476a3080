"""The checks of `jackstay doctor`, which also run before every launch."""

import shutil
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from jackstay.backends.base import Check
from jackstay.backends.memory import format_size
from jackstay.backends.trtllm import machine
from jackstay.errors import SetupError
from jackstay.extras import require_packages
from jackstay.launch.needs import Needs
from jackstay.launch.plan import SHARED_MEMORY_MIB
from jackstay.launch.triton import Triton
from jackstay.launch.workspace import SHARED_MEMORY

_GATEWAY_PACKAGES = ("fastapi", "uvicorn", "uvloop")
_SERVER_PACKAGES = (*_GATEWAY_PACKAGES, "llguidance", "transformers", "xgrammar")
_MULTI_GPU_SHARED_MEMORY_MIB = 512


class Finding(NamedTuple):
    subject: str
    text: str
    is_fault: bool = False


def examine(needs: Needs, program: str | None = None) -> Iterator[Finding]:
    checks: dict[str, Check] = {
        "Triton": lambda: _check_triton(needs, Triton.find(program)),
        "Packages": lambda: _check_packages(needs),
        "Model files": lambda: _check_files(needs),
        **(needs.backend.list_checks(needs) if needs.backend else {}),
        "Ranks": lambda: _check_ranks(needs),
        "Shared memory": lambda: _check_shared_memory(needs),
    }
    faults = set()
    for subject, check in checks.items():
        try:
            if text := check():
                yield Finding(subject, text)
        except SetupError as fault:
            # An engine that cannot be read fails several checks in the same words.
            if str(fault) not in faults:
                faults.add(str(fault))
                yield Finding(subject, str(fault), is_fault=True)


def require(needs: Needs, program: str | None = None) -> None:
    if faults := [finding.text for finding in examine(needs, program) if finding.is_fault]:
        raise SetupError("\n".join(faults))


def _check_triton(needs: Needs, triton: Triton) -> str:
    triton.check_python()
    if not triton.backends:
        return f"{triton.program}, which finds its backends itself"
    if missing := sorted(name for name in needs.triton_backends if not triton.has_backend(name)):
        other = ", or use --backend python" if missing == ["tensorrtllm"] else ""
        raise SetupError(
            f"{triton.program} lacks the backend library libtriton_{missing[0]}.so. "
            f"Use {machine.CONTAINER}{other}."
        )
    if triton.is_from_wheel and machine.release(numpy := metadata.version("numpy")) >= (2, 0):
        raise SetupError(
            f"This Triton garbles tensors under numpy {numpy}. Run `pip install 'numpy<2'`."
        )
    return f"{triton.program}, with backends {', '.join(sorted(triton.backends))}"


def _check_packages(needs: Needs) -> str | None:
    if needs.is_foreign or not (backend := needs.backend):
        require_packages(_GATEWAY_PACKAGES, "server", "The server")
        return None
    names = sorted({*_SERVER_PACKAGES, *backend.packages})
    # NVIDIA's container has a Triton. Elsewhere it comes with the `cpu` extra.
    require_packages(names, "server" if backend.needs_gpu else "cpu", "The server")
    return ", ".join(f"{name} {metadata.version(name)}" for name in names)


def _check_files(needs: Needs) -> str | None:
    if not (deployment := needs.deployment):
        return None
    for folder in filter(None, [deployment.checkpoint_dir, deployment.engine_dir]):
        if not folder.is_dir():
            raise SetupError(
                f"The repository refers to {folder}, which is missing. Mount it at that path, "
                "or write the repository again with `jackstay repo`."
            )
    return str(deployment.checkpoint_dir)


def _check_ranks(needs: Needs) -> str | None:
    world_size = needs.world_size
    if needs.asked_world_size not in (None, world_size):
        raise SetupError(
            f"--world_size is {needs.asked_world_size}, but the model has {world_size} rank(s), "
            f"its tensor times its pipeline parallelism. Pass --world_size {world_size}."
        )
    wrapper = needs.launch.multi_node_wrapper
    if needs.num_nodes > 1 and not wrapper:
        raise SetupError("--nodes needs --backend pytorch.")
    if world_size % needs.num_nodes:
        raise SetupError(f"{world_size} rank(s) cannot be split over {needs.num_nodes} nodes.")
    if not needs.launch.uses_mpirun(world_size, needs.num_nodes):
        return None
    for program in filter(None, ["mpirun", wrapper]):
        if not shutil.which(program):
            raise SetupError(
                f"{world_size} ranks need {program} on PATH, as in {machine.CONTAINER}."
            )
    return f"{world_size}, started by mpirun"


def _check_shared_memory(needs: Needs) -> str:
    needed_mib = _MULTI_GPU_SHARED_MEMORY_MIB if needs.world_size > 1 else 3 * SHARED_MEMORY_MIB
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < needed_mib << 20:
        raise SetupError(
            f"{SHARED_MEMORY} has {format_size(free)} free, and the server needs {needed_mib} MiB. "
            "In Docker pass --shm-size 2g; in Kubernetes mount a memory-backed emptyDir there."
        )
    return f"{format_size(free)} free"
