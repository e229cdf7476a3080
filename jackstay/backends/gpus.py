"""The NVIDIA GPUs that this process may use, from nvidia-smi, so that CUDA is not started."""

import csv
import os
import re
import subprocess
from dataclasses import dataclass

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
        Gpu(row[0], row[1], int(row[2]) if row[2].isdecimal() else None, _numbers(row[3]))
        for row in csv.reader(table, skipinitialspace=True)
        if len(row) == 4
    ]
    # A driver that lacks one field refuses the whole query.
    gpus = gpus or [Gpu(uuid, name) for name, uuid in _LISTED_GPU.findall(_ask_driver("-L"))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else _select(gpus, chosen)


def read_driver_version() -> str | None:
    versions = _ask_driver("--query-gpu=driver_version", "--format=csv,noheader").split()
    return versions[0] if versions else None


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


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
