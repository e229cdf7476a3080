"""Backends behind one protocol. Each is imported only when it is the one that serves."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jackstay.repository.settings import Deployment
    from jackstay.runtimes.protocol import Runtime
    from jackstay.tokenizer import Tokenizer

_LOADERS = {
    "cpp": "jackstay.runtimes.tensorrt.cpp:load",
    "python": "jackstay.runtimes.tensorrt.executor:load",
    "pytorch": "jackstay.runtimes.tensorrt.llm_api:load",
    "cpu": "jackstay.runtimes.cpu.runtime:load",
}


def load_runtime(deployment: "Deployment", tokenizer: "Tokenizer") -> "Runtime":
    return resolve_name(_LOADERS[deployment.backend])(deployment, tokenizer)
