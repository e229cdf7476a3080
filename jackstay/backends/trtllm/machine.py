"""What this machine has for TensorRT-LLM, learnt without importing it into this process."""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

from jackstay.backends.gpus import visible_gpus
from jackstay.errors import SetupError

CONTAINER = "nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3"
CONTAINER_VERSION = "1.2.1"
"""That of the TensorRT-LLM in it."""


def count_gpus() -> int | None:
    """None where there is no nvidia-smi, yet a driver: TensorRT-LLM imports only with one."""
    if shutil.which("nvidia-smi"):
        return len(visible_gpus())
    try:
        _import_tensorrt_llm()
    except SetupError:
        return 0
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if chosen is None else len(set(chosen.split(",")) - {"", "-1"})


def tensorrt_llm_version() -> str | None:
    # A model repository has a folder of this name, which has no origin.
    if not ((spec := find_spec("tensorrt_llm")) and spec.origin):
        return None
    # A source tree on the path has no metadata.
    return installed_version("tensorrt_llm") or _import_tensorrt_llm()


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """The major and minor number: (1, 3) for 1.3.0rc29."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def has_engines(version: str) -> bool:
    return release(version) < (1, 3)


def container_command() -> str:
    return (
        "docker run --rm -it --gpus all --network host --shm-size 2g "
        f'-v "$HOME/.cache:/root/.cache" -v "$PWD:$PWD" -w "$PWD" {CONTAINER}'
    )


def not_installed(problem: str) -> SetupError:
    return SetupError(
        f"{problem} Run jackstay in NVIDIA's container:\n  {container_command()}\n"
        "or pass --backend cpu."
    )


def ask_python(*arguments: str) -> str:
    """What a Python process prints after "verdict: ", amid TensorRT-LLM's log."""
    process = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True)
    if not (verdict := re.search(r"verdict: (\S+)", process.stdout)):
        cause = "\n".join(process.stderr.splitlines()[-10:])
        raise SetupError(f"TensorRT-LLM is installed but does not work:\n{cause}")
    return verdict[1]


def _import_tensorrt_llm() -> str:
    return ask_python("-c", "import tensorrt_llm; print('verdict:', tensorrt_llm.__version__)")
