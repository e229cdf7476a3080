"""What `jackstay doctor` and a launch check for TensorRT-LLM. Each is a `base.Check`."""

import re
from importlib import metadata

from jackstay.backends.base import LaunchRequest
from jackstay.backends.gpus import visible_gpus
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.gpu_memory import check_deployment_fits
from jackstay.backends.trtllm.llm_options import LlmSetup
from jackstay.backends.trtllm.releases import find_release
from jackstay.config import GpuOptions
from jackstay.errors import SetupError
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


def check_pytorch_release() -> str:
    if machine.release(version := _require_version()) < (1, 2):
        raise SetupError(
            f"The pytorch backend needs TensorRT-LLM 1.2 or later, and {version} is installed. "
            f"Use {machine.CONTAINER}."
        )
    return version


def check_pytorch_launch(request: LaunchRequest) -> str:
    version = check_pytorch_release()
    if not request.is_foreign:
        options = _read_options(request)
        LlmSetup.choose(options, find_release(version, options))
    if request.deployment:
        refuse_pytorch_stages(request.deployment.pipeline_parallel)
    return version


def check_executor_release(request: LaunchRequest) -> str:
    version = check_engine_release(request)
    if not request.is_foreign:
        find_release(version, _read_options(request))
    return version


def refuse_pytorch_stages(pipeline_parallel: int) -> None:
    """It keeps grammars for `max_batch_size` slots, but hands out that many for each stage."""
    if pipeline_parallel > 1:
        raise SetupError(
            "--pipeline-parallel cannot be used with the pytorch backend: in every release of "
            "TensorRT-LLM that jackstay knows, guided requests would soon start to fail. "
            "Use --tensor-parallel, or an engine."
        )


def check_engine_release(request: LaunchRequest) -> str:
    version = _require_version()
    engine = EngineConfig.read(request.engine_dir) if request.engine_dir else None
    if not machine.has_engines(version):
        raise SetupError(
            f"Engines are gone from TensorRT-LLM {version}. Use --backend pytorch, "
            f"or {_container_of(engine.version if engine else machine.CONTAINER_VERSION)}."
        )
    if engine and (built := engine.version) != version.partition("+")[0]:
        raise SetupError(
            f"The engine was built by TensorRT-LLM {built}, and {version} is installed. "
            f"Build it again here, or use {_container_of(built)}."
        )
    manifest = Manifest.read(request.engine_dir) if request.engine_dir else None
    if manifest and (built := manifest.recipe.tensorrt or ""):
        tensorrt = machine.installed_version("tensorrt")
        if tensorrt not in (None, built):
            raise SetupError(
                f"The engine was built by TensorRT {built}, and {tensorrt} is installed. "
                f"Build it again here, or use {_container_of(version)}."
            )
    return version


def check_xgrammar(request: LaunchRequest) -> str | None:
    """We try each guide on the xgrammar package, which protects only an engine of that version."""
    if request.is_foreign:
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


def check_engine(request: LaunchRequest) -> str | None:
    if not request.engine_dir:
        return None
    engine = EngineConfig.read(request.engine_dir)
    engine.check_servable(request.engine_dir)
    limits = {
        "max_batch_size": request.max_batch_size,
        "max_seq_len": request.deployment.max_seq_len if request.deployment else None,
    }
    for name, asked in limits.items():
        if asked and asked > (built := getattr(engine, name)):
            raise SetupError(
                f"The repository's {name} is {asked}, but the engine's limit of {built} wins. "
                f"Lower it, or build the engine again with --{name.replace('_', '-')} {asked}."
            )
    if request.reuses_kv_cache and not engine.can_reuse_kv_cache:
        raise SetupError(
            "The repository turns KV cache reuse on, which this engine cannot do. Turn it off, "
            "or build the engine with --use_paged_context_fmha enable."
        )
    return (
        f"{request.engine_dir}: {engine.max_batch_size} sequences of {engine.max_seq_len} tokens, "
        f"prompts of {engine.max_prompt_len}"
    )


def check_gpu_count(world_size: int, num_nodes: int) -> int:
    """The number of GPUs that each machine needs, if this one has them."""
    num_needed = world_size // num_nodes or 1
    if (num_visible := machine.count_gpus()) is not None and num_visible < num_needed:
        fix = "lower --tensor-parallel or --pipeline-parallel"
        raise SetupError(
            f"The model needs {num_needed} GPU(s) on this machine, with {num_visible} visible. "
            "Check CUDA_VISIBLE_DEVICES and Docker's --gpus, "
            f"or {fix if num_visible else 'use --backend cpu'}."
        )
    return num_needed


def check_gpus(request: LaunchRequest, world_size: int) -> str:
    num_needed = check_gpu_count(world_size, request.num_nodes)
    if not (gpus := visible_gpus()):
        return "not examined, as there is no nvidia-smi"
    manifest = Manifest.read(request.engine_dir) if request.engine_dir else None
    for gpu in gpus[:num_needed]:
        if manifest and manifest.recipe.gpu not in (None, gpu.name):
            raise SetupError(
                f"The engine was built on {manifest.recipe.gpu} and does not fit {gpu.name}. "
                "Build it again on this machine."
            )
        if request.deployment:
            check_deployment_fits(request.deployment, gpu)
    return ", ".join(gpu.name for gpu in gpus)


def _read_options(request: LaunchRequest) -> GpuOptions:
    return request.deployment.gpu if request.deployment else GpuOptions()


def _require_version() -> str:
    if not (version := machine.tensorrt_llm_version()):
        raise machine.not_installed("This backend needs TensorRT-LLM, which is not installed.")
    return version


def _container_of(version: str) -> str:
    if tag := _CONTAINER_TAGS.get(version):
        return f"nvcr.io/nvidia/tritonserver:{tag}-trtllm-python-py3"
    return f"TensorRT-LLM {version}"
