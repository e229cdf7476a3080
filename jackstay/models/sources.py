"""From what a user calls a model (an alias, a hub id or a folder) to its files."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint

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
    if hub_id := find_hub_id(model):
        from jackstay.models.hub import download

        name = model.lower() if model.lower() in ALIASES else hub_id
        folder = download(hub_id, revision, weights, trust_remote_code)
    elif revision:
        raise SetupError(f"--revision is for hub models, and {model} is a folder.")
    else:
        folder = _as_path(model).resolve()
        name = folder.name
    checkpoint = Checkpoint(name, folder, hub_id, trust_remote_code)
    checkpoint.check(weights)
    return checkpoint


def fetch_weights(checkpoint: Checkpoint) -> None:
    """Complete a checkpoint at the very commit of its configs."""
    if checkpoint.hub_id:
        fetch_checkpoint(checkpoint.hub_id, True, checkpoint.revision, checkpoint.trust_remote_code)
    else:
        checkpoint.check_weights()


def fetch_tokenizer(model: str, trust_remote_code: bool) -> Checkpoint:
    """Like `fetch_checkpoint`, but a folder may hold a tokenizer and nothing else."""
    folder = _as_path(model).resolve()
    if model and (folder / "tokenizer.json").is_file():
        return Checkpoint(folder.name, folder, trust_remote_code=trust_remote_code)
    return fetch_checkpoint(model, weights=False, trust_remote_code=trust_remote_code)


def find_hub_id(model: str) -> str | None:
    """The hub id that `model` stands for, or None if it is a folder. A checkpoint here wins."""
    path = _as_path(model)
    if model and (path / "config.json").is_file():
        return None
    if model.lower() in ALIASES:
        return ALIASES[model.lower()]
    if model and path.is_dir():
        return None
    if path.is_file():
        raise SetupError(f"{model} is a file. Name the folder that holds the model's config.json.")
    if match := _HUB_ID.fullmatch(model):
        return match[1]
    if "/" in model:
        raise SetupError(f"There is no folder {path.absolute()}.")
    guesses = get_close_matches(model.lower(), ALIASES, n=1)
    hint = f"Did you mean {guesses[0]}?" if guesses else f"The aliases: {', '.join(ALIASES)}."
    raise SetupError(f"{model!r} is no alias, folder or hub id (owner/name). {hint}")


def _as_path(model: str) -> Path:
    return Path(os.path.expanduser(model))  # noqa: PTH111  pathlib raises for an unknown ~user.
