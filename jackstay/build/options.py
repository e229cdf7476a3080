"""What decides a build. Each field is also a flag of `jackstay build`, `repo` and `serve`."""

from typing import Annotated, Literal

from cyclopts import Parameter
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

Backend = Literal["cpp", "python", "pytorch", "cpu"]
Dtype = Literal["auto", "float16", "bfloat16", "float32"]
Quantization = Literal["none", "int8", "int4", "fp8", "awq"]

DEFAULT_BATCH_SIZE = 64


@Parameter(name="*")
class BuildOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: Backend | None = None
    """Default: the first of cpp, python, pytorch and cpu that can run this model here."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    trust_remote_code: Annotated[bool, Parameter(negative="")] = False
    """Run Python code that comes with the model."""
    dtype: Dtype = "auto"
    """The type of weights and activations. On cpu, float32 means full precision."""
    quantization: Quantization | None = None
    """How to compress the weights. Default: int8 on cpu, none on a GPU."""
    calibration_dataset: str | None = None
    """A data set's folder or hub id, for fp8 and awq. Default: TensorRT-LLM's, cnn_dailymail."""
    tensor_parallel: PositiveInt | None = None
    """GPUs across which each layer is split. Default: 1."""
    pipeline_parallel: PositiveInt | None = None
    """Stages into which the layers are split. Default: 1."""
    max_batch_size: int | None = Field(None, ge=1, lt=2**31)
    """Sequences that run at once. Default: 64."""
    max_seq_len: int | None = Field(None, ge=2, lt=2**31)
    """Tokens of a prompt and its reply together. Default: the model's context."""
    max_num_tokens: int | None = Field(None, ge=1, lt=2**31)
    """Tokens in one step on a GPU; longer prompts take several steps. Default: 8192."""

    @property
    def world_size(self) -> int:
        return (self.tensor_parallel or 1) * (self.pipeline_parallel or 1)


def to_flags(options: BaseModel) -> list[str]:
    """The command line that gives these options, nested ones included."""
    flags = []
    for name, field in type(options).model_fields.items():
        value, flag = getattr(options, name), name.replace("_", "-")
        if isinstance(value, BaseModel):
            flags += to_flags(value)
        elif value != field.default and isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value != field.default:
            flags.append(f"--{flag}={value}")
    return flags
