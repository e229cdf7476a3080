"""The one settings object from which a model repository is rendered, and which it stores."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from jackstay.runtimes.cpu.options import CpuOptions
from jackstay.runtimes.tensorrt.options import GpuOptions
from jackstay.server.limits import Limits

Backend = Literal["cpp", "python", "pytorch", "cpu"]

SETTINGS_FILE = Path("tensorrt_llm_bls", "1", "jackstay.json")


class Deployment(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1] = 1
    model: str
    """The name that clients see."""
    backend: Backend
    checkpoint_dir: Path
    """Holds the tokenizer and configs; for `pytorch`, the weights too."""
    engine_dir: Path | None = None
    trust_remote_code: bool = False
    max_batch_size: int = 64
    max_seq_len: int
    prefix_cache: bool = True
    limits: Limits = Limits()
    cpu: CpuOptions = CpuOptions()
    gpu: GpuOptions = GpuOptions()

    @classmethod
    def read(cls, repository: Path) -> "Deployment":
        return cls.model_validate_json((repository / SETTINGS_FILE).read_bytes())
