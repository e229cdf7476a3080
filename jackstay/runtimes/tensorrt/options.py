"""Settings of the TensorRT-LLM runtimes. Each field is also a flag of `jackstay serve`."""

from pydantic import BaseModel, ConfigDict, Field


class GpuOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kv_cache_fraction: float = Field(0.9, gt=0, lt=1)
    """Share of the free GPU memory that the KV cache takes."""
