"""Which backend runs a model on this machine.

`triton_backends` are the names of the backends that this machine's Triton has. None means that the
model is to run in the caller's process, with no Triton.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jackstay.backends import BACKENDS, get_backend
from jackstay.backends.base import Backend
from jackstay.backends.trtllm.machine import not_installed
from jackstay.config import BackendName
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report

CONTAINER_BACKEND: BackendName = "cpp"
"""The usual choice in NVIDIA's container."""


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose_backend(
    asked: BackendName | None,
    checkpoint: Checkpoint,
    engine_dir: Path | None,
    triton_backends: Collection[str] | None,
) -> Backend:
    """The one that was asked for, else the first that fits, whose reason is reported."""
    if asked:
        backend = get_backend(asked)
        if backend.triton_backend and triton_backends is None:
            raise SetupError(
                f"The {asked} backend runs only inside Triton. Start it with `jackstay serve`, "
                "or run the same engine in this process with the python backend."
            )
        return backend
    if not (choice := find_backend(checkpoint, engine_dir, triton_backends)):
        raise not_installed("This machine has a GPU but no TensorRT-LLM.")
    report(f"Backend: {choice.backend.name}, because {choice.reason}")
    return choice.backend


def find_backend(
    checkpoint: Checkpoint | None, engine_dir: Path | None, triton_backends: Collection[str] | None
) -> Choice | None:
    """None on a machine with a GPU that no installed backend can use."""
    remark = ""
    for backend in map(get_backend, BACKENDS):
        if engine_dir:
            is_its_own = backend.recognizes_engine(engine_dir.expanduser())
            reason = "--engine-dir holds an engine for it" if is_its_own else None
        else:
            reason = backend.claim(checkpoint)
        if not reason:
            continue
        if backend.triton_backend in (None, *(triton_backends or ())):
            return Choice(backend, reason + remark)
        remark = f", and {backend.name} needs Triton with its {backend.triton_backend} backend"
    if engine_dir:
        raise SetupError(
            f"{engine_dir} holds no engine. An engine's folder is the one that `jackstay build` "
            "prints, or the --output_dir of trtllm-build."
        )
    return None
