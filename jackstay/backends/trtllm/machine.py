"""What this machine has for TensorRT-LLM, learnt without importing it into this process."""

import csv
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from jackstay.errors import SetupError

CONTAINER = "nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3"

_LISTED_GPU = re.compile(r"^GPU \d+: (.+?)(?: \(UUID: (.+)\))?$", re.MULTILINE)


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_mib: int | None = None
    """None where it is not known, or where the GPU shares the system's memory."""
    compute_capability: tuple[int, ...] = ()


def visible_gpus() -> list[Gpu]:
    query = "--query-gpu=uuid,name,memory.total,compute_cap"
    table = _ask_driver(query, "--format=csv,noheader,nounits").splitlines()
    gpus = [
        Gpu(row[0], row[1], int(row[2]) if row[2].isdecimal() else None, release(row[3]))
        for row in csv.reader(table, skipinitialspace=True)
        if len(row) == 4
    ]
    # A driver that lacks one field refuses the whole query.
    gpus = gpus or [Gpu(uuid, name) for name, uuid in _LISTED_GPU.findall(_ask_driver("-L"))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else _select(gpus, chosen)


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


def ask_python(*arguments: str) -> str:
    """What a Python process prints after "verdict: ", amid TensorRT-LLM's log."""
    process = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True)
    if not (verdict := re.search(r"verdict: (\S+)", process.stdout)):
        cause = "\n".join(process.stderr.splitlines()[-10:])
        raise SetupError(f"TensorRT-LLM is installed but does not work:\n{cause}")
    return verdict[1]


def _import_tensorrt_llm() -> str:
    return ask_python("-c", "import tensorrt_llm; print('verdict:', tensorrt_llm.__version__)")


def _ask_driver(*flags: str) -> str:
    try:
        command = ["nvidia-smi", *flags]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""


def _select(gpus: list[Gpu], chosen: str) -> list[Gpu]:
    """As CUDA reads the list: indices or the starts of UUIDs, up to the first that names no GPU."""
    selected: list[Gpu] = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [Gpu(entry, gpu.name, None, gpu.compute_capability) for gpu in gpus]
        else:
            matches = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if not matches:
            break
        selected.append(matches[0])
    return selected
