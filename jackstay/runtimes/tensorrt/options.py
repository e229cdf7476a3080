"""Settings of the TensorRT-LLM runtimes. Each field is also a flag of `jackstay serve`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat


class GpuOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kv_cache_fraction: float = Field(0.9, gt=0, lt=1)
    """Share of the free GPU memory that the KV cache takes."""
    grammar_engine: Literal["xgrammar", "llguidance"] = "xgrammar"
    """The server's one grammar engine. Only `pytorch` has llguidance."""
    stall_timeout_s: PositiveFloat = 180
    """How long TensorRT-LLM may owe a token before it counts as stuck."""
