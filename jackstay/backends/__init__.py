"""Backends behind one protocol. Each is imported only when it is the one that serves."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jackstay.config import Deployment
    from jackstay.core.runtime import Runtime
    from jackstay.models.tokenizer import Tokenizer

_LOADERS = {
    "cpp": "jackstay.backends.trtllm.cpp:load",
    "python": "jackstay.backends.trtllm.executor:load",
    "pytorch": "jackstay.backends.trtllm.llm_api:load",
    "cpu": "jackstay.backends.openvino.runtime:load",
}


def load_runtime(deployment: "Deployment", tokenizer: "Tokenizer") -> "Runtime":
    return resolve_name(_LOADERS[deployment.backend])(deployment, tokenizer)
