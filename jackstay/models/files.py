"""The files of a checkpoint: which ones are needed, and whether each is whole."""

import codecs
import hashlib
import json
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from jackstay.errors import SetupError
from jackstay.models.cache import cache_dir, hash_of, remember

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken")
_TOKENIZER = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
)
_METADATA = (*_TOKENIZER, "config.json", "generation_config.json", "hf_quant_config.json")
# In the order in which transformers looks for them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
GGUF_ADVICE = (
    "jackstay cannot read GGUF, the format of llama.cpp. Name the Hugging Face model from which "
    "the file was made, which its model card gives as the base model. For 4-bit weights, add "
    "--quantization int4."
)
_LFS_POINTER = b"version https://git-lfs"


def list_files(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def has_vocabulary(names: Collection[str]) -> bool:
    return bool(_matching(names, _VOCABULARIES))


def is_gguf_only(names: Collection[str]) -> bool:
    is_readable = ADAPTER_CONFIG in names or weights_entry(names)
    return not is_readable and any(name.lower().endswith(".gguf") for name in names)


def select_tokenizer(names: Collection[str]) -> list[str]:
    return sorted(_matching(names, _TOKENIZER))


def select_metadata(names: Collection[str], trust_remote_code: bool) -> list[str]:
    """Of a model's files, those that a tokenizer and the configs need."""
    code = [name for name in names if name.endswith(".py") and "/" not in name]
    return sorted(_matching(names, _METADATA) + (code if trust_remote_code else []))


def weights_entry(names: Collection[str], formats: Sequence[str] = MODEL_WEIGHTS) -> str | None:
    """Of a model's files, the one that holds or lists the weights in the best format."""
    return next((name for name in formats if name in names), None)


def shard_files(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return []
    weight_map = read_json(entry).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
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


def check_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise SetupError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
        )
    if path.suffix == ".json" and start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16)):
        raise SetupError(
            f"{path} starts with a byte order mark, which transformers cannot read. "
            "Save it as plain UTF-8."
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


def digest_files(folder: Path, names: list[str]) -> str:
    for name in names:
        check_file(folder / name)
    with ThreadPoolExecutor() as pool:
        digests = pool.map(_digest_file, (folder / name for name in names))
        return hash_of(dict(zip(names, digests, strict=True)))


def _digest_file(path: Path) -> str:
    """A file is read again only when its `stat` changes, as it does with every write."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return remember(cache_dir() / "digests" / hash_of(identity), compute)
