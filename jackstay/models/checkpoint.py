"""A Hugging Face checkpoint on disk."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from jackstay.errors import SetupError, first_fault
from jackstay.models.adapter import Adapter
from jackstay.models.files import (
    GGUF_ADVICE,
    check_file,
    digest_files,
    has_vocabulary,
    is_gguf_only,
    list_files,
    read_json,
    select_metadata,
    shard_files,
    weights_entry,
)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


class _Config(BaseModel):
    """The types of what builds read from config.json, where it is there."""

    architectures: list[str] | None = None
    model_type: str = ""
    vocab_size: PositiveInt = 1
    hidden_size: PositiveInt = 1
    num_hidden_layers: PositiveInt = 1
    num_attention_heads: PositiveInt = 1
    num_key_value_heads: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    rope_scaling: dict[str, Any] | None = None
    text_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The alias, the hub id or the folder's name."""
    folder: Path
    hub_id: str | None = None
    trust_remote_code: bool = False
    adapter: Adapter | None = None
    """Not yet merged: `folder` holds the base model. `sources.fetch_weights` merges it."""

    @cached_property
    def revision(self) -> str:
        """The hub's commit, or a digest of the folder's configs, tokenizer and weights."""
        if self.hub_id:
            return self.folder.name
        return digest_files(self.folder, self.metadata_files + self.weight_files)

    @property
    def tokenizer_revision(self) -> str:
        """Like `revision`, without the weights."""
        return self.folder.name if self.hub_id else digest_files(self.folder, self.metadata_files)

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        config = read_json(path)
        try:
            _Config.model_validate(config, strict=True)
        except ValidationError as error:
            raise SetupError(f"{path}: {first_fault(error)}.") from error
        return config

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal config nests."""
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def architecture(self) -> str:
        return (self.config.get("architectures") or ["an unnamed architecture"])[0]

    @property
    def context_len(self) -> int | None:
        config = self.text_config
        length = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if length and rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
            trained = rope.get("original_max_position_embeddings", length)
            return max(length, int(trained * rope["factor"]))
        return length

    @property
    def has_safetensors(self) -> bool:
        return any(name.endswith(".safetensors") for name in self.weight_files)

    @property
    def is_quantized(self) -> bool:
        has_sidecar = (self.folder / "hf_quant_config.json").exists()
        return has_sidecar or bool(self.text_config.get("quantization_config"))

    @property
    def is_safe_to_convert(self) -> bool:
        """Whether `folder` has no stray weights and no `auto_map`, so it needs no `link_into`."""
        others = set(list_files(self.folder)) - {*self.weight_files}
        configs = (name for name in self.metadata_files if name.endswith("config.json"))
        return not (
            any(name.endswith((".safetensors", ".bin", ".pth", ".pt")) for name in others)
            or any("auto_map" in read_json(self.folder / name) for name in configs)
        )

    def link_into(self, folder: Path) -> None:
        """Make a view that holds just the files of `revision`.

        Converters load every weight file that they find, and some of TensorRT-LLM's run the code
        that `auto_map` names whatever they are told.
        """
        for name in self.metadata_files + self.weight_files:
            original, view = self.folder / name, folder / name
            view.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("config.json") and not self.trust_remote_code:
                content = read_json(original)
                content.pop("auto_map", None)
                view.write_text(json.dumps(content), encoding="utf-8")
            else:
                view.symlink_to(original)

    def remote_code_error(self) -> SetupError:
        return SetupError(
            f"{self.name} works only with Python code that comes with it. "
            "Read that code, and pass --trust-remote-code to run it."
        )

    def check(self) -> None:
        """Name the file that is missing or damaged before a parser trips over it."""
        if is_gguf_only(list_files(self.folder)):
            raise SetupError(f"{self.folder}: {GGUF_ADVICE}")
        names = self.metadata_files
        if "config.json" not in names:
            raise SetupError(
                f"{self.folder} has no config.json. A model folder holds a Hugging Face "
                "checkpoint: config.json, tokenizer files and safetensors weights."
            )
        if "pretrained_config" in self.config or "mapping" in self.config:
            raise SetupError(
                f"{self.folder} was made by TensorRT-LLM. Name the Hugging Face model that it came "
                "from; an engine that is already built goes in --engine-dir."
            )
        if not has_vocabulary(names):
            raise SetupError(f"{self.name} has no tokenizer: tokenizer.json is missing.")
        for name in names:
            check_file(self.folder / name)
        if "tokenizer.json" not in names and "tokenizer_config.json" in names:
            needs_code = "auto_map" in read_json(self.folder / "tokenizer_config.json")
            if needs_code and not self.trust_remote_code:
                raise self.remote_code_error()

    def check_weights(self) -> None:
        if not (names := self.weight_files):
            raise SetupError(f"{self.name} has no weights: model.safetensors is missing.")
        for name in names:
            check_file(self.folder / name)

    @property
    def metadata_files(self) -> list[str]:
        return select_metadata(list_files(self.folder), self.trust_remote_code)

    @property
    def weight_files(self) -> list[str]:
        entry = weights_entry(list_files(self.folder))
        return [entry, *shard_files(self.folder / entry)] if entry else []
