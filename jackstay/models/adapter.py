"""A PEFT LoRA adapter on disk."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jackstay.errors import SetupError
from jackstay.models import files


@dataclass(frozen=True)
class Adapter:
    folder: Path
    hub_id: str | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        return files.read_json(self.folder / files.ADAPTER_CONFIG)

    @property
    def base_model(self) -> str:
        name = self.config.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise SetupError(
                f"{self.folder / files.ADAPTER_CONFIG} names no base model. "
                "Set base_model_name_or_path in it to a hub id or a folder."
            )
        return name

    @property
    def tokenizer_files(self) -> list[str]:
        """Empty unless it brings a tokenizer of its own, as when it was trained on new tokens."""
        names = files.select_tokenizer(files.list_files(self.folder))
        return names if files.has_vocabulary(names) else []

    @property
    def revision(self) -> str:
        """The hub's commit, or a digest of the adapter's files."""
        if self.hub_id:
            return self.folder.name
        names = [files.ADAPTER_CONFIG, self.weight_file, *self.tokenizer_files]
        return files.digest_files(self.folder, names)

    @property
    def weight_file(self) -> str:
        if not (name := files.weights_entry(files.list_files(self.folder), files.ADAPTER_WEIGHTS)):
            raise SetupError(f"The adapter in {self.folder} lacks {files.ADAPTER_WEIGHTS[0]}.")
        return name

    def check(self) -> None:
        kind, task = self.config.get("peft_type"), self.config.get("task_type")
        if kind != "LORA":
            raise SetupError(
                f"{self.folder} holds an adapter of type {kind}, and jackstay merges only LORA. "
                "Merge it with peft, write a folder with `save_pretrained`, and name that."
            )
        if task not in (None, "CAUSAL_LM"):
            raise SetupError(f"The adapter in {self.folder} is for {task}, not for writing text.")
