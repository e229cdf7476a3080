"""The limits and the shape of a TensorRT engine, as `trtllm-build` recorded them."""

from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from jackstay.errors import SetupError, first_fault
from jackstay.models.files import read_json


def _model(*path: str, **default: Any) -> Any:
    return Field(validation_alias=AliasPath("pretrained_config", *path), **default)


def _build(*path: str, **default: Any) -> Any:
    return Field(validation_alias=AliasPath("build_config", *path), **default)


class EngineConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: str
    """Of the TensorRT-LLM that built the engine."""
    architecture: str | None = _model("architecture", default=None)
    dtype: str | None = _model("dtype", default=None)
    logits_dtype: str = _model("logits_dtype", default="float32")
    vocab_size: int = _model("vocab_size")
    tensor_parallel: int = _model("mapping", "tp_size", default=1, ge=1)
    pipeline_parallel: int = _model("mapping", "pp_size", default=1, ge=1)
    context_parallel: int = _model("mapping", "cp_size", default=1, ge=1)
    kv_cache_quantization: str | None = _model("quantization", "kv_cache_quant_algo", default=None)
    max_batch_size: int = _build("max_batch_size", ge=1)
    max_seq_len: int = _build("max_seq_len", ge=2)
    max_beam_width: int = _build("max_beam_width", default=1, ge=1)
    max_num_tokens: int | None = _build("max_num_tokens", default=None)
    max_input_len: int | None = _build("max_input_len", default=None)
    kv_cache_type: str | None = _build("kv_cache_type", default=None)
    gathers_context_logits: bool = _build("gather_context_logits", default=False)
    paged_kv_cache: bool | None = _build("plugin_config", "paged_kv_cache", default=None)
    packed_input: bool = _build("plugin_config", "remove_input_padding", default=True)
    attention_plugin: str | None = _build("plugin_config", "gpt_attention_plugin", default="auto")
    fused_attention: bool = _build("plugin_config", "context_fmha", default=True)
    paged_context: bool = _build("plugin_config", "use_paged_context_fmha", default=False)
    """Needed for KV reuse and for chunked context, which is on exactly when this is."""

    @classmethod
    def read(cls, engine_dir: Path) -> "EngineConfig":
        path = engine_dir / "config.json"
        if not path.is_file():
            raise SetupError(
                f"{path} is missing. An engine's folder is the --output_dir of trtllm-build."
            )
        content = read_json(path)
        if "builder_config" in content:
            raise SetupError(f"The engine in {engine_dir} has an obsolete format. Build it again.")
        if "build_config" not in content:
            raise SetupError(
                f"{engine_dir} holds a checkpoint, not an engine. "
                "An engine's folder is the --output_dir of trtllm-build."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise SetupError(f"{path}: {first_fault(error)}.") from error

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel

    @property
    def max_prompt_len(self) -> int:
        limits = [
            self.max_seq_len - 1,
            None if self.paged_context else self.max_num_tokens,
            None if self.fused_attention else self.max_input_len,
        ]
        return min(limit for limit in limits if limit)

    @property
    def can_reuse_kv_cache(self) -> bool:
        return self.paged_context and not self.gathers_context_logits

    def check_servable(self, engine_dir: Path) -> None:
        """Refuse an engine that lacks a rank, or what in-flight batching needs."""
        if self.context_parallel > 1:
            raise SetupError(f"{engine_dir}: engines with context parallelism are not supported.")
        for rank in range(self.world_size):
            if not (file := engine_dir / f"rank{rank}.engine").is_file():
                raise SetupError(f"{file} is missing; the engine has {self.world_size} rank(s).")
        is_paged = (
            self.kv_cache_type.lower().endswith("paged")
            if self.kv_cache_type
            else self.paged_kv_cache is not False
        )
        needs = {
            "--kv_cache_type paged": is_paged,
            "--remove_input_padding enable": self.packed_input,
            "--gpt_attention_plugin auto": self.attention_plugin is not None,
        }
        if missing := [flag for flag, is_met in needs.items() if not is_met]:
            raise SetupError(
                f"The engine in {engine_dir} cannot batch requests in flight. "
                f"Build it again with {' '.join(missing)}."
            )
