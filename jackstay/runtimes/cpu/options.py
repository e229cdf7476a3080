"""Settings of the CPU runtime. Each field is also a flag of `jackstay serve`."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class CpuOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kv_cache_mib: PositiveInt = 1024
    """Memory for the KV cache."""
    jump_forward: bool = True
    """Skip the model steps of text that the guide forces."""
    drafts: bool = True
    """Guess the next tokens and verify them in one step. Replies do not change."""
    threads: PositiveInt | None = None
    """Threads for the model. Default: one per core."""
