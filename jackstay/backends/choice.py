"""Which backend serves a model on this machine."""

from pathlib import Path

from jackstay.backends.openvino.stored_engine import DESCRIPTION_FILE
from jackstay.backends.trtllm import machine
from jackstay.config import Backend, BuildOptions
from jackstay.errors import SetupError
from jackstay.models.cache import cache_dir, hash_of, remember
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report


def choose_backend(
    checkpoint: Checkpoint, options: BuildOptions, engine_dir: Path | None = None
) -> Backend:
    """The one that was asked for, else the first that can run; a choice is reported."""
    if options.backend:
        return options.backend
    backend, reason = _for_engine(engine_dir) if engine_dir else _first_fit(checkpoint)
    report(f"Backend: {backend}, because {reason}")
    return backend


def require_tensorrt_llm(backend: Backend, checkpoint: Checkpoint) -> str:
    """The installed version, if it can run this model on this backend."""
    version = machine.tensorrt_llm_version()
    if version is None:
        task = "The pytorch backend" if backend == "pytorch" else "Building an engine"
        raise not_installed(f"{task} needs TensorRT-LLM, which is not installed.")
    if backend == "pytorch":
        check_pytorch_release(version)
    elif obstacle := _engine_obstacle(checkpoint, version):
        raise SetupError(f"No engine can be built: {obstacle}. Use --backend pytorch.")
    return version


def check_pytorch_release(version: str) -> None:
    if machine.release(version) < (1, 2):
        raise SetupError(
            f"The pytorch backend needs TensorRT-LLM 1.2 or later, and {version} is installed. "
            f"Use {machine.CONTAINER}."
        )


def is_cpu_engine(engine_dir: Path) -> bool:
    return (engine_dir.expanduser() / DESCRIPTION_FILE).is_file()


def _first_fit(checkpoint: Checkpoint) -> tuple[Backend, str]:
    if not (gpus := machine.visible_gpus()):
        return "cpu", "no NVIDIA GPU is visible"
    if (version := machine.tensorrt_llm_version()) is None:
        raise not_installed(f"This machine has a GPU ({gpus[0].name}) but no TensorRT-LLM.")
    if obstacle := _engine_obstacle(checkpoint, version):
        return "pytorch", obstacle
    return _engine_runner(f"TensorRT-LLM {version} can build an engine")


def _for_engine(engine_dir: Path) -> tuple[Backend, str]:
    if is_cpu_engine(engine_dir):
        return "cpu", "--engine-dir holds a CPU engine"
    return _engine_runner("--engine-dir was given")


def _engine_runner(reason: str) -> tuple[Backend, str]:
    from jackstay.launch.triton import has_backend

    if has_backend("tensorrtllm"):
        return "cpp", f"{reason} and Triton has its tensorrtllm backend"
    return "python", f"{reason} and Triton lacks its tensorrtllm backend"


def _engine_obstacle(checkpoint: Checkpoint, version: str) -> str | None:
    if not machine.has_engines(version):
        return f"engines are gone from TensorRT-LLM 1.3 and later, and {version} is installed"
    if checkpoint.is_quantized:
        return f"{checkpoint.name} is already quantized"
    probe = ["-m", "jackstay.backends.trtllm.convert", "probe", str(checkpoint.folder)]
    probe += ["--trust-remote-code"] if checkpoint.trust_remote_code else []
    key = hash_of([version, checkpoint.config, checkpoint.trust_remote_code])
    verdict = remember(cache_dir() / "converters" / key, lambda: machine.ask_python(*probe))
    if verdict == "needs-code":
        raise checkpoint.remote_code_error()
    if verdict != "yes":
        return f"TensorRT-LLM {version} has no engine for {checkpoint.architecture}"
    return None


def not_installed(problem: str) -> SetupError:
    return SetupError(
        f"{problem} Run jackstay in NVIDIA's container:\n  {machine.container_command()}\n"
        "or pass --backend cpu."
    )
