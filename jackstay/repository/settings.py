"""The one settings object from which a model repository is rendered, and which it stores."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from jackstay.build.files import first_fault
from jackstay.build.options import DEFAULT_BATCH_SIZE, Backend, Dtype
from jackstay.errors import SetupError
from jackstay.runtimes.cpu.options import CpuOptions
from jackstay.runtimes.tensorrt.options import GpuOptions
from jackstay.server.limits import Limits

SETTINGS_FILE = Path("tensorrt_llm_bls", "1", "jackstay.json")
TOKENIZER_INFO_FILE = Path("tensorrt_llm", "1", "xgrammar_tokenizer_info.json")


class Deployment(BaseModel):
    """Stored repositories must keep opening: add fields with defaults, and never rename one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1] = 1
    model: str
    """The name that clients see."""
    backend: Backend
    checkpoint_dir: Path
    """Holds the tokenizer and configs; for `pytorch`, the weights too."""
    engine_dir: Path | None = None
    tokenizer_info: Path | None = None
    """For `cpp`: the file of which the repository holds a copy."""
    trust_remote_code: bool = False
    dtype: Dtype = "auto"
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    max_batch_size: int = DEFAULT_BATCH_SIZE
    max_seq_len: int
    max_num_tokens: int | None = None
    prefix_cache: bool = True
    limits: Limits = Limits()
    cpu: CpuOptions = CpuOptions()
    gpu: GpuOptions = GpuOptions()

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @classmethod
    def read(cls, repository: Path) -> "Deployment":
        path = repository / SETTINGS_FILE
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise SetupError(f"Cannot read the repository's settings in {path}: {error}") from error
        except ValidationError as error:
            raise SetupError(
                f"{path}: {first_fault(error)}. If a newer jackstay wrote it, upgrade; "
                "else write it again with `jackstay repo`."
            ) from error
