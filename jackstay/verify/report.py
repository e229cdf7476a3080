"""`jackstay verify --report`: a file for a bug report, with no prompt, key or host name in it."""

import os
import platform
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from jackstay.backends.gpus import read_driver_version, visible_gpus
from jackstay.backends.trtllm.machine import installed_version
from jackstay.errors import JackstayError
from jackstay.verify.speed import measure_speed
from jackstay.verify.subject import PROMPT, Failure, Subject
from jackstay.verify.suite import Result

_PACKAGES = (
    *("jackstay", "tensorrt_llm", "tensorrt", "openvino", "torch", "transformers"),
    *("xgrammar", "llguidance", "tritonclient", "nvidia-pytriton"),
)


async def make_report(subject: Subject, results: list[Result]) -> dict[str, Any]:
    return {
        "server": await _describe_server(subject),
        "machine": _describe_machine(),
        "checks": [_describe_result(result, subject) for result in results],
        "benchmark": [asdict(timing) for timing in await measure_speed(subject)],
    }


async def _describe_server(subject: Subject) -> dict[str, str] | None:
    """Its model, backend and number of ranks, which only its metrics tell."""
    if not subject.metrics_url:
        return None
    try:
        return await subject.read_labels("jackstay_info")
    except (Failure, JackstayError):
        return None


def _describe_machine() -> dict[str, Any]:
    """This one, which is the server's if `verify` runs beside it."""
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "triton_container": os.environ.get("NVIDIA_TRITON_SERVER_VERSION"),
        "gpu_driver": read_driver_version(),
        "gpus": [
            {"name": gpu.name, "memory_mib": gpu.memory_mib, "capability": gpu.compute_capability}
            for gpu in visible_gpus()
        ],
        "packages": {name: version for name in _PACKAGES if (version := installed_version(name))},
    }


def _describe_result(result: Result, subject: Subject) -> dict[str, str]:
    """A check that passed saw only the model's text, which is left out."""
    described = {"name": result.name, "status": result.status}
    if result.status == "pass":
        return described
    detail = result.detail.replace(PROMPT, "[prompt]")
    urls = filter(None, (subject.metrics_url, subject.transport.name))
    for host in filter(None, (urlsplit(url).hostname for url in urls)):
        detail = detail.replace(host, "[host]")
    return described | {"detail": detail}
