"""The device that `--device` names."""

import torch

from jackstay.errors import SetupError


def choose_device(name: str | None) -> torch.device:
    """Without a name: CUDA, else MPS, else the CPU."""
    num_cuda = torch.cuda.device_count() if torch.cuda.is_available() else 0
    counts = {"cuda": num_cuda, "mps": torch.mps.device_count(), "cpu": 1}
    kind, _, index = (name or next(kind for kind in counts if counts[kind])).partition(":")
    if int(index or 0) >= counts[kind]:
        usable = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        raise SetupError(f"--device {name} is not here: torch {torch.__version__} sees {usable}.")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)
