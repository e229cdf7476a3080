"""The registry of backends. `base.Backend` says what each of them provides."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jackstay.backends.base import Backend
    from jackstay.config import BackendName, Deployment
    from jackstay.core.runtime import Runtime
    from jackstay.models.tokenizer import Tokenizer

# Without --backend they are asked in this order. Each is imported when it is first needed.
BACKENDS: dict["BackendName", str] = {
    "cpp": "jackstay.backends.trtllm.backend:CppBackend",
    "python": "jackstay.backends.trtllm.backend:PythonBackend",
    "pytorch": "jackstay.backends.trtllm.backend:PyTorchBackend",
    "transformers": "jackstay.backends.transformers.backend:TransformersBackend",
    "cpu": "jackstay.backends.openvino.backend:CpuBackend",
}


def get_backend(name: "BackendName") -> "Backend":
    return resolve_name(BACKENDS[name])(name)


def load_runtime(deployment: "Deployment", tokenizer: "Tokenizer") -> "Runtime":
    return get_backend(deployment.backend).load_runtime(deployment, tokenizer)
