"""The checks of `jackstay doctor`, which also run before every launch.

Each returns what it found, None if it does not apply, or raises `SetupError` with the fix.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from jackstay.backends.choice import check_pytorch_release, not_installed
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.memory import check_memory, format_size
from jackstay.errors import SetupError
from jackstay.launch.needs import Needs
from jackstay.launch.plan import SHARED_MEMORY_MIB, uses_mpirun
from jackstay.launch.triton import Triton
from jackstay.launch.workspace import SHARED_MEMORY
from jackstay.models.cache import Manifest

# The newest Triton release that holds each TensorRT-LLM, from Triton's compatibility table.
_CONTAINER_TAGS = {
    "0.17.0": "25.01",
    "0.17.0.post1": "25.02",
    "0.18.0": "25.03",
    "0.18.2": "25.04",
    "0.19.0": "25.05",
    "0.20.0": "25.07",
    "0.21.0": "25.08",
    "1.0.0": "25.10",
    "1.1.0": "26.02",
    "1.2.0": "26.03",
    "1.2.1": "26.07",
}
_SERVER_PACKAGES = ("fastapi", "llguidance", "transformers", "uvicorn", "xgrammar")
_MULTI_GPU_SHARED_MEMORY_MIB = 512


class Finding(NamedTuple):
    subject: str
    text: str
    is_fault: bool = False


def examine(needs: Needs, program: str | None = None) -> Iterator[Finding]:
    checks: dict[str, Callable[[Needs], str | None]] = {
        "Triton": lambda needs: _check_triton(needs, Triton.find(program)),
        "Packages": _check_packages,
        "Model files": _check_files,
        "TensorRT-LLM": _check_tensorrt_llm,
        "xgrammar": _check_xgrammar,
        "Engine": _check_engine,
        "Ranks": _check_ranks,
        "GPUs": check_gpus,
        "Shared memory": _check_shared_memory,
    }
    faults = set()
    for subject, check in checks.items():
        try:
            if text := check(needs):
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
    wanted = needs.triton_backends or ({"tensorrtllm"} if needs.backend == "cpp" else set())
    if missing := sorted(name for name in wanted if not triton.has_backend(name)):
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
    if needs.is_foreign:
        return None
    extra = "cpu" if needs.backend == "cpu" else "server"
    names = (*_SERVER_PACKAGES, *["openvino"] * (extra == "cpu"))
    if missing := [name for name in names if not find_spec(name)]:
        raise SetupError(
            f"Missing packages: {', '.join(missing)}. Install jackstay with its `{extra}` extra: "
            f"`pip install '.[{extra}]'` in a checkout."
        )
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


def _check_tensorrt_llm(needs: Needs) -> str | None:
    if not needs.uses_gpu:
        return None
    if not (version := machine.tensorrt_llm_version()):
        if needs.backend == "cpp" and needs.engine_dir:
            return "no Python package, so the engine's version is not compared"
        raise not_installed("The GPU backends need TensorRT-LLM, which is not installed.")
    if needs.backend == "pytorch":
        check_pytorch_release(version)
    elif not machine.has_engines(version):
        raise SetupError(
            f"Engines are gone from TensorRT-LLM {version}. Use --backend pytorch, "
            f"or {_container_of(needs.engine.version if needs.engine else '1.2.1')}."
        )
    if needs.engine and (built := needs.engine.version) != version.partition("+")[0]:
        raise SetupError(
            f"The engine was built by TensorRT-LLM {built}, and {version} is installed. "
            f"Build it again here, or use {_container_of(built)}."
        )
    manifest = Manifest.read(needs.engine_dir) if needs.engine_dir else None
    if manifest and (built := manifest.recipe.tensorrt or ""):
        tensorrt = machine.installed_version("tensorrt")
        if tensorrt not in (None, built):
            raise SetupError(
                f"The engine was built by TensorRT {built}, and {tensorrt} is installed. "
                f"Build it again here, or use {_container_of(version)}."
            )
    return version


def _check_xgrammar(needs: Needs) -> str | None:
    """Guides are tried on the package first. That protects an engine only if it has the same."""
    if needs.backend not in ("cpp", "python") or needs.is_foreign:
        return None
    try:
        requirements = " ".join(metadata.requires("tensorrt_llm") or [])
        installed = metadata.version("xgrammar")
    except metadata.PackageNotFoundError:
        return None
    if not (pin := re.search(r"\bxgrammar ?\(?==([\w.]+)", requirements)):
        return None
    if installed != pin[1]:
        raise SetupError(
            f"TensorRT-LLM is built with xgrammar {pin[1]}, and {installed} is installed: a guide "
            "that only one of them takes would fail every request in flight. "
            f"Run `pip install xgrammar=={pin[1]}`, or use {machine.CONTAINER}."
        )
    return f"{installed}, as in TensorRT-LLM"


def _check_engine(needs: Needs) -> str | None:
    if not (needs.engine_dir and (engine := needs.engine)):
        return None
    engine.check_servable(needs.engine_dir)
    limits = {
        "max_batch_size": needs.max_batch_size,
        "max_seq_len": needs.deployment.max_seq_len if needs.deployment else None,
    }
    for name, asked in limits.items():
        if asked and asked > (built := getattr(engine, name)):
            raise SetupError(
                f"The repository's {name} is {asked}, but the engine's limit of {built} wins. "
                f"Lower it, or build the engine again with --{name.replace('_', '-')} {asked}."
            )
    if needs.reuses_kv_cache and not engine.can_reuse_kv_cache:
        raise SetupError(
            "The repository turns KV cache reuse on, which this engine cannot do. Turn it off, "
            "or build the engine with --use_paged_context_fmha enable."
        )
    return (
        f"{needs.engine_dir}: {engine.max_batch_size} sequences of {engine.max_seq_len} tokens, "
        f"prompts of {engine.max_prompt_len}"
    )


def _check_ranks(needs: Needs) -> str | None:
    world_size = needs.world_size
    if needs.asked_world_size not in (None, world_size):
        raise SetupError(
            f"--world_size is {needs.asked_world_size}, but the model has {world_size} rank(s), "
            f"its tensor times its pipeline parallelism. Pass --world_size {world_size}."
        )
    if needs.num_nodes > 1 and needs.backend != "pytorch":
        raise SetupError("--nodes needs --backend pytorch.")
    if world_size % needs.num_nodes:
        raise SetupError(f"{world_size} rank(s) cannot be split over {needs.num_nodes} nodes.")
    if not uses_mpirun(needs.backend, world_size, needs.num_nodes):
        return None
    for program in ("mpirun", *["trtllm-llmapi-launch"] * (needs.num_nodes > 1)):
        if not shutil.which(program):
            raise SetupError(
                f"{world_size} ranks need {program} on PATH, as in {machine.CONTAINER}."
            )
    return f"{world_size}, started by mpirun"


def check_gpus(needs: Needs) -> str | None:
    if not needs.uses_gpu:
        return None
    num_needed = needs.world_size // needs.num_nodes or 1
    if (num_visible := machine.count_gpus()) is not None and num_visible < num_needed:
        fix = "lower --tensor-parallel or --pipeline-parallel"
        raise SetupError(
            f"The model needs {num_needed} GPU(s) on this machine, with {num_visible} visible. "
            "Check CUDA_VISIBLE_DEVICES and Docker's --gpus, "
            f"or {fix if num_visible else 'use --backend cpu'}."
        )
    if not (gpus := machine.visible_gpus()):
        return "not examined, as there is no nvidia-smi"
    manifest = Manifest.read(needs.engine_dir) if needs.engine_dir else None
    for gpu in gpus[:num_needed]:
        if manifest and manifest.recipe.gpu not in (None, gpu.name):
            raise SetupError(
                f"The engine was built on {manifest.recipe.gpu} and does not fit {gpu.name}. "
                "Build it again on this machine."
            )
        if needs.deployment:
            check_memory(needs.deployment, gpu)
    return ", ".join(gpu.name for gpu in gpus)


def _check_shared_memory(needs: Needs) -> str:
    needed_mib = _MULTI_GPU_SHARED_MEMORY_MIB if needs.world_size > 1 else 3 * SHARED_MEMORY_MIB
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < needed_mib << 20:
        raise SetupError(
            f"{SHARED_MEMORY} has {format_size(free)} free, and the server needs {needed_mib} MiB. "
            "In Docker pass --shm-size 2g; in Kubernetes mount a memory-backed emptyDir there."
        )
    return f"{format_size(free)} free"


def _container_of(version: str) -> str:
    if tag := _CONTAINER_TAGS.get(version):
        return f"nvcr.io/nvidia/tritonserver:{tag}-trtllm-python-py3"
    return f"TensorRT-LLM {version}"
