"""Which of OpenVINO's 8-bit kernels suit this processor."""

from functools import cache
from pathlib import Path


def has_vnni() -> bool:
    """With these instructions, OpenVINO's own matrix products quantize their activations."""
    return any(flag.endswith("vnni") for flag in _read_flags())


def prefers_w8a8() -> bool:
    """On plain AVX2, integer convolutions are twice as fast as those matrix products."""
    return "avx2" in _read_flags() and "avx512f" not in _read_flags() and not has_vnni()


@cache
def _read_flags() -> frozenset[str]:
    """Only Linux lists them."""
    listing = Path("/proc/cpuinfo")
    return frozenset(listing.read_text().split() if listing.exists() else ())
