"""A stand-in for TensorRT-LLM: the same names and signatures, with transformers on a CPU inside."""

import standin_machine as machine

from .llmapi import LLM, SamplingParams
from .mapping import Mapping

__all__ = ["LLM", "Mapping", "SamplingParams"]
__version__ = machine.read("version")

print(f"[TensorRT-LLM] TensorRT LLM version: {__version__}")
