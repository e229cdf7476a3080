"""A Hugging Face checkpoint on disk: which files it takes, and whether they are whole."""

import hashlib
import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from jackstay.build.cache import cache_dir, hash_of, remember
from jackstay.errors import SetupError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken")
_METADATA = (
    *_VOCABULARIES,
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
)
_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The alias, the hub id or the folder's name."""
    folder: Path
    hub_id: str | None = None
    trust_remote_code: bool = False

    @cached_property
    def revision(self) -> str:
        """The hub's commit, or a digest of the folder's content, which reads new weights once."""
        if self.hub_id:
            return self.folder.name
        return self._digest_of(self.metadata_files + self.weight_files)

    @property
    def tokenizer_revision(self) -> str:
        """Like `revision`, but blind to the weights."""
        return self.folder.name if self.hub_id else self._digest_of(self.metadata_files)

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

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

    def remote_code_error(self) -> SetupError:
        return SetupError(
            f"{self.name} works only with Python code that comes with it. "
            "Read that code, and pass --trust-remote-code to run it."
        )

    def check(self, weights: bool) -> None:
        """Name the file that is missing or damaged before a parser trips over it."""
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
            _check_file(self.folder / name)
        if "tokenizer.json" not in names and "tokenizer_config.json" in names:
            needs_code = "auto_map" in read_json(self.folder / "tokenizer_config.json")
            if needs_code and not self.trust_remote_code:
                raise self.remote_code_error()
        if weights:
            self.check_weights()

    def check_weights(self) -> None:
        if not (names := self.weight_files):
            raise SetupError(
                f"{self.name} has no weights: model.safetensors is missing. "
                "GGUF and ONNX files and LoRA adapters cannot be served."
            )
        for name in names:
            _check_file(self.folder / name)

    def _digest_of(self, names: list[str]) -> str:
        for name in names:
            _check_file(self.folder / name)
        with ThreadPoolExecutor() as pool:
            digests = pool.map(_digest, (self.folder / name for name in names))
            return hash_of(dict(zip(names, digests, strict=True)))

    @property
    def metadata_files(self) -> list[str]:
        return select_metadata(list_files(self.folder), self.trust_remote_code)

    @property
    def weight_files(self) -> list[str]:
        entry = weights_entry(list_files(self.folder))
        return [entry, *shard_files(self.folder / entry)] if entry else []


def list_files(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def has_vocabulary(names: Collection[str]) -> bool:
    return bool(_matching(names, _VOCABULARIES))


def select_metadata(names: Collection[str], trust_remote_code: bool) -> list[str]:
    """Of a model's files, those that a tokenizer and the configs need."""
    code = [name for name in names if name.endswith(".py") and "/" not in name]
    return sorted(_matching(names, _METADATA) + (code if trust_remote_code else []))


def weights_entry(names: Collection[str]) -> str | None:
    """Of a model's files, the one that holds or lists the weights in the best format."""
    return next((name for name in _WEIGHTS if name in names), None)


def shard_files(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return []
    shards = sorted(set(read_json(entry).get("weight_map", {}).values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise SetupError(f"{entry} must list weight files that lie beside it in `weight_map`.")
    return shards


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [
        name
        for name in names
        if any(
            fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
            for pattern in patterns
        )
    ]


def _check_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise SetupError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
        )
    if path.name.endswith("config.json"):
        read_json(path)
    elif path.suffix == ".safetensors" and not _is_whole_safetensors(path):
        raise SetupError(f"{path} is damaged or cut short. Delete it and download it again.")


def _is_whole_safetensors(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > min(size, 100_000_000):  # the format's own limit
            return False
        try:
            header = json.loads(file.read(header_size))
            ends = [
                info["data_offsets"][1] for key, info in header.items() if key != "__metadata__"
            ]
        except (ValueError, LookupError, TypeError, AttributeError):
            return False
    return 8 + header_size + max(ends, default=0) == size


def _digest(path: Path) -> str:
    """Any write changes a file's ctime, so its digest holds for as long as its status does."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return remember(cache_dir() / "digests" / hash_of(identity), compute)
