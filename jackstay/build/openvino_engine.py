"""The CPU engine on disk: a checkpoint's weights, fused and quantized for the OpenVINO graph.

The graph itself is put together at load time, in under a second. It rests on a private OpenVINO
operation, so a stored graph would not outlive an OpenVINO upgrade; these files do.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from pydantic_core import from_json

from jackstay.build.openvino_architecture import Architecture
from jackstay.errors import SetupError

ENGINE_FORMAT = 1
DESCRIPTION_FILE = "engine.json"

Precision = Literal["int8", "float32"]
Floats = NDArray[np.float32]

_NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
}
_LINEARS = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "gate": ["mlp.gate_proj"],
    "up": ["mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


class Description(BaseModel):
    format_version: Literal[1] = 1
    precision: Precision
    architecture: Architecture


def check_supported(config: dict[str, Any]) -> None:
    Architecture.from_config(config)


def export_engine(checkpoint_dir: Path, output_dir: Path, precision: Precision) -> None:
    """Write one array at a time, so that memory stays near the size of the largest."""
    config = from_json((checkpoint_dir / "config.json").read_bytes())
    architecture = Architecture.from_config(config)
    output_dir.mkdir(parents=True, exist_ok=True)
    for name, array in _convert(_Checkpoint(checkpoint_dir), config, precision):
        np.save(output_dir / f"{name}.npy", array)
    description = Description(precision=precision, architecture=architecture)
    (output_dir / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2))


def read_engine(engine_dir: Path) -> tuple[Description, dict[str, NDArray[Any]]]:
    """The arrays are mapped, not read."""
    description = Description.model_validate_json((engine_dir / DESCRIPTION_FILE).read_bytes())
    paths = engine_dir.glob("*.npy")
    return description, {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in paths}


class _Checkpoint:
    def __init__(self, folder: Path) -> None:
        import ml_dtypes  # noqa: F401  Teaches numpy bfloat16.
        from safetensors import SafetensorError, safe_open

        self._folder = folder
        self._readers: dict[str, Callable[[str], NDArray[Any]]] = {}
        for path in sorted(folder.glob("*.safetensors")):
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise SetupError(f"{path} is damaged ({error}). Fetch it again.") from error
            self._readers |= dict.fromkeys(file.keys(), file.get_tensor)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str) -> Floats:
        if name not in self:
            raise SetupError(
                f"No *.safetensors file in {self._folder} holds {name}. The cpu backend needs the "
                "whole checkpoint of a causal language model, in safetensors format."
            )
        return self._readers[name](name).astype(np.float32)


def _convert(
    checkpoint: _Checkpoint, config: dict[str, Any], precision: Precision
) -> Iterator[tuple[str, NDArray[Any]]]:
    def linear(name: str, sources: list[str]) -> Iterator[tuple[str, NDArray[Any]]]:
        weight = np.concatenate([checkpoint.read(f"{source}.weight") for source in sources])
        if precision == "int8":
            scale = np.maximum(np.abs(weight).max(axis=1, keepdims=True), 1e-12) / 127
            yield f"{name}.scale", scale
            weight = np.rint(weight / scale).astype(np.int8)
        yield name, weight
        if f"{sources[0]}.bias" in checkpoint:
            yield f"{name}.bias", np.concatenate([checkpoint.read(f"{s}.bias") for s in sources])

    embeddings = checkpoint.read("model.embed_tokens.weight")
    yield "embeddings", embeddings.astype(np.float16 if precision == "int8" else np.float32)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        for name, source in _NORMS.items():
            if f"{prefix}.{source}.weight" in checkpoint:
                yield f"{layer}.{name}", checkpoint.read(f"{prefix}.{source}.weight")
        for name, sources in _LINEARS.items():
            yield from linear(f"{layer}.{name}", [f"{prefix}.{source}" for source in sources])
    yield "final_norm", checkpoint.read("model.norm.weight")
    is_tied = config.get("tie_word_embeddings") and "lm_head.weight" not in checkpoint
    yield from linear("head", ["model.embed_tokens" if is_tied else "lm_head"])
