"""What this machine has for TensorRT-LLM, learnt without importing it into this process."""

import csv
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from jackstay.errors import SetupError

CONTAINER = "nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3"


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_mib: int | None
    """None where the GPU shares the system's memory."""
    free_mib: int | None
    compute_capability: tuple[int, ...]


def visible_gpus() -> list[Gpu]:
    query = "--query-gpu=uuid,name,memory.total,memory.free,compute_cap"
    try:
        table = subprocess.check_output(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"],
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=60,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for row in csv.reader(table.splitlines(), skipinitialspace=True) if len(row) == 5]
    gpus = [
        Gpu(uuid, name, _number(total), _number(free), release(capability))
        for uuid, name, total, free, capability in rows
    ]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else _select(gpus, chosen)


def tensorrt_llm_version() -> str | None:
    if find_spec("tensorrt_llm") is None:
        return None
    # A source tree on the path has no metadata.
    question = "import tensorrt_llm; print('verdict:', tensorrt_llm.__version__)"
    return installed_version("tensorrt_llm") or ask_python("-c", question)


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
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if not (verdict := re.search(r"verdict: (\S+)", process.stdout)):
        cause = "\n".join(process.stderr.splitlines()[-10:])
        raise SetupError(f"TensorRT-LLM is installed but does not work:\n{cause}")
    return verdict[1]


def _select(gpus: list[Gpu], chosen: str) -> list[Gpu]:
    """As CUDA reads the list: indices or the starts of UUIDs, up to the first that names no GPU."""
    selected: list[Gpu] = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [Gpu(entry, gpu.name, None, None, gpu.compute_capability) for gpu in gpus]
        else:
            matches = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if not matches:
            break
        selected.append(matches[0])
    return selected


def _number(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() else None
