"""A `Deployment`, which a model repository stores, and its options. Each is also a flag."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from cyclopts import Parameter
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from jackstay.errors import SetupError, first_fault

SETTINGS_FILE = Path("tensorrt_llm_bls", "1", "jackstay.json")
TOKENIZER_INFO_FILE = Path("tensorrt_llm", "1", "xgrammar_tokenizer_info.json")

BackendName = Literal["cpp", "python", "pytorch", "transformers", "cpu"]
Dtype = Literal["auto", "float16", "bfloat16", "float32"]
Quantization = Literal["none", "int8", "int4", "fp8", "awq"]

DEFAULT_BATCH_SIZE = 64


@Parameter(name="*")
class BuildOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: BackendName | None = None
    """Default: the first of cpp, python, pytorch, transformers and cpu that fits."""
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
    max_beam_width: int | None = Field(None, ge=1, le=16)
    """The widest beam search on a TensorRT engine. Default: 1, or that of --engine-dir."""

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
    device: str | None = Field(None, pattern=r"^(cpu|mps|cuda(:[0-9]+)?)$")
    """For transformers: cpu, mps, cuda or cuda:N. Default: CUDA, else MPS, else the CPU."""


def _read_mapping(given: Any) -> str | None:
    """As JSON, so that a repository or an exported deployment does not depend on the file."""
    if given is None:
        return None
    try:
        if isinstance(given, str) and given.startswith("{"):
            given = json.loads(given)
        elif isinstance(given, str | Path):
            given = yaml.safe_load(Path(given).expanduser().read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(error) from None
    if not isinstance(given, dict):
        raise ValueError("it must hold a mapping of options")
    return json.dumps(given, default=str, separators=(",", ":"))


class GpuOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kv_cache_fraction: float = Field(0.9, gt=0, lt=1)
    """Share of the free GPU memory that the KV cache takes."""
    grammar_engine: Literal["xgrammar", "llguidance"] = "xgrammar"
    """The server's one grammar engine. Only `pytorch` has llguidance."""
    stall_timeout_s: PositiveFloat = 180
    """How long TensorRT-LLM may owe a token before it counts as stuck."""
    llm_options: Annotated[str | None, BeforeValidator(_read_mapping)] = None
    """For pytorch: a YAML file in the form of trtllm-serve's extra options, or its JSON."""
    assume_trtllm_version: str | None = None
    """Treat a TensorRT-LLM that jackstay does not know as this version, such as 1.4.0."""


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_queue_size: PositiveInt = 1024
    """Sequences in flight, running or waiting, before new requests are turned away."""
    request_timeout_s: PositiveFloat = 600
    """The longest that a request may take."""
    default_max_tokens: PositiveInt = 4096
    """The longest reply to a request that sets no `max_tokens`."""
    max_attempts: PositiveInt = 6
    """Tries at a guided reply that fails the final check or falls into a loop."""


class ModelSettings(BuildOptions):
    """The flags that `repo`, `serve` and `export` share."""

    engine_dir: Path | None = None
    """An engine that is already built. It is used in place; MODEL gives the tokenizer."""
    prefix_cache: bool | None = None
    """Reuse the KV cache between prompts that begin alike. Default: on, except on cpp."""
    limits: Annotated[Limits, Parameter(name="*", group="Limits")] = Limits()
    cpu: Annotated[CpuOptions, Parameter(name="*", group="The cpu and transformers backends")] = (
        CpuOptions()
    )
    gpu: Annotated[GpuOptions, Parameter(name="*", group="GPU backends")] = GpuOptions()

    @classmethod
    def from_flat(cls, options: dict[str, Any]) -> Self:
        """From one keyword for each flag, with those of the nested groups among the others."""
        fields = dict(options)
        for group, info in cls.model_fields.items():
            if isinstance(info.default, BaseModel):
                names = fields.keys() & type(info.default).model_fields.keys()
                fields[group] = {name: fields.pop(name) for name in names}
        return cls.model_validate(fields)


class Deployment(BaseModel):
    """Stored repositories must keep opening: add fields with defaults, and never rename one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1] = 1
    model: str
    """The name that clients see."""
    backend: BackendName
    checkpoint_dir: Path
    """Holds the tokenizer and configs; without an engine, the weights too."""
    engine_dir: Path | None = None
    tokenizer_info: Path | None = None
    """For `cpp`: the file of which the repository holds a copy."""
    normalizes_logprobs: bool = True
    """For `cpp`: its config.pbtxt gives every greedy token probability 1, as that of 0.1.0 does."""
    trust_remote_code: bool = False
    dtype: Dtype = "auto"
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    max_batch_size: int = DEFAULT_BATCH_SIZE
    max_seq_len: int
    max_num_tokens: int | None = None
    max_beam_width: int = 1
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
