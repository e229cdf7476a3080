"""From what a user calls a model (an alias, a hub id or a folder) to its files."""

import os
import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from jackstay.errors import SetupError
from jackstay.models import files
from jackstay.models.adapter import Adapter
from jackstay.models.cache import is_built
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.merge import merge_adapter, plan_merge, require_merger

ALIASES = {
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "qwen2.5-0.5b": "Qwen/Qwen2.5-0.5B-Instruct",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B-Instruct",
    "qwen3-0.6b": "Qwen/Qwen3-0.6B",
    "qwen3-8b": "Qwen/Qwen3-8B",
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "mistral-7b": "mistralai/Mistral-7B-Instruct-v0.3",
}

_HUB_ID = re.compile(r"(?:https://huggingface\.co/|hf:(?://)?)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)


def fetch_checkpoint(
    model: str | Path,
    weights: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Find or download a model. Without `weights`, only its configs and tokenizer are needed."""
    model = str(model)
    hub_id = find_hub_id(model)
    folder = _locate(model, hub_id, revision, trust_remote_code)
    name = model.lower() if hub_id and model.lower() in ALIASES else hub_id or folder.name
    if (folder / files.ADAPTER_CONFIG).is_file():
        checkpoint = _fetch_base(name, Adapter(folder, hub_id), trust_remote_code)
    else:
        checkpoint = Checkpoint(name, folder, hub_id, trust_remote_code)
        checkpoint.check()
    return fetch_weights(checkpoint) if weights else checkpoint


def fetch_weights(checkpoint: Checkpoint) -> Checkpoint:
    """The whole checkpoint, at the very commit of its configs, with its adapter merged in."""
    if adapter := checkpoint.adapter:
        if adapter.hub_id:
            _download(adapter.hub_id, adapter.revision, True, checkpoint.trust_remote_code)
        if not is_built(plan_merge(checkpoint, adapter)):
            require_merger()
            files.check_file(adapter.folder / adapter.weight_file)
            fetch_weights(replace(checkpoint, adapter=None))
        return merge_adapter(checkpoint, adapter)
    if checkpoint.hub_id:
        _download(checkpoint.hub_id, checkpoint.revision, True, checkpoint.trust_remote_code)
    checkpoint.check_weights()
    return checkpoint


def fetch_tokenizer(model: str, trust_remote_code: bool) -> Checkpoint:
    """Like `fetch_checkpoint`, but a folder may hold a tokenizer and nothing else."""
    folder = _as_path(model).resolve()
    if model and (folder / "tokenizer.json").is_file():
        return Checkpoint(folder.name, folder, trust_remote_code=trust_remote_code)
    return fetch_checkpoint(model, weights=False, trust_remote_code=trust_remote_code)


def find_hub_id(model: str) -> str | None:
    """The hub id that `model` stands for, or None if it is a folder. A checkpoint here wins."""
    path = _as_path(model)
    if model and any((path / name).is_file() for name in ("config.json", files.ADAPTER_CONFIG)):
        return None
    if model.lower() in ALIASES:
        return ALIASES[model.lower()]
    if model and path.is_dir():
        return None
    if model.lower().endswith(".gguf"):
        raise SetupError(f"{model}: {files.GGUF_ADVICE}")
    if path.is_file():
        raise SetupError(f"{model} is a file. Name the folder that holds the model's config.json.")
    if match := _HUB_ID.fullmatch(model):
        return match[1]
    if "/" in model:
        raise SetupError(f"There is no folder {path.absolute()}.")
    guesses = get_close_matches(model.lower(), ALIASES, n=1)
    hint = f"Did you mean {guesses[0]}?" if guesses else f"The aliases: {', '.join(ALIASES)}."
    raise SetupError(f"{model!r} is no alias, folder or hub id (owner/name). {hint}")


def _fetch_base(name: str, adapter: Adapter, trust_remote_code: bool) -> Checkpoint:
    """As in transformers: the model beside an adapter in a folder, else the one that it names."""
    adapter.check()
    hub_id, folder = None, adapter.folder
    if adapter.hub_id or not files.weights_entry(files.list_files(folder)):
        base = adapter.base_model
        try:
            # peft records an id as it was typed, and old ones such as "gpt2" have no owner.
            is_bare_id = "/" not in base and not _as_path(base).is_dir()
            hub_id = base if is_bare_id else find_hub_id(base)
            revision = adapter.config.get("revision") if hub_id else None
            folder = _locate(base, hub_id, revision, trust_remote_code)
        except SetupError as error:
            where = f"base_model_name_or_path in {adapter.folder / files.ADAPTER_CONFIG}"
            raise type(error)(f"{error} It is the adapter's base model: {where}.") from error
        if (folder / files.ADAPTER_CONFIG).is_file():
            raise SetupError(f"{base}, the base model of {name}, holds an adapter itself.")
    checkpoint = Checkpoint(name, folder, hub_id, trust_remote_code, adapter)
    checkpoint.check()
    if checkpoint.is_quantized:
        raise SetupError(
            f"The base model of {name} is quantized, so the adapter cannot be merged into it. "
            f"Name the unquantized model as base_model_name_or_path in {files.ADAPTER_CONFIG}."
        )
    return checkpoint


def _locate(model: str, hub_id: str | None, revision: str | None, trust_remote_code: bool) -> Path:
    if hub_id:
        return _download(hub_id, revision, False, trust_remote_code)
    if revision:
        raise SetupError(f"--revision is for hub models, and {model} is a folder.")
    return _as_path(model).resolve()


def _download(hub_id: str, revision: str | None, weights: bool, trust_remote_code: bool) -> Path:
    from jackstay.models.hub import download  # The hub's client is slow to import.

    return download(hub_id, revision, weights, trust_remote_code)


def _as_path(model: str) -> Path:
    return Path(os.path.expanduser(model))  # noqa: PTH111  pathlib raises for an unknown ~user.
