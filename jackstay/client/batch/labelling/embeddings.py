"""Sentence embeddings from a model in the sentence-transformers layout."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jackstay.errors import SetupError
from jackstay.extras import require_packages

Floats = NDArray[np.floating[Any]]
Encoder = Callable[[dict[str, NDArray[np.int64]]], Floats]
"""From a batch of token ids and masks to a vector for each token."""

_MAX_TOKENS = 256
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_POOLING_FILE = "1_Pooling/config.json"
_SETTINGS_FILE = "sentence_bert_config.json"


class Embedder:
    def __init__(self, model: str) -> None:
        """`model` is a folder or a hub id. A name alone is one of sentence-transformers' own."""
        require_packages(["tokenizers"], "embeddings", "--embeddings")
        from tokenizers import Tokenizer

        small_files = ["config.json", "tokenizer.json", _POOLING_FILE, _SETTINGS_FILE]
        folder = _fetch(model, [*small_files, *(f"{name}*" for name in _ONNX_FILES)])
        if not (folder / "tokenizer.json").is_file():
            raise SetupError(f"{model} has no tokenizer.json, so it cannot embed examples")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        max_tokens = _read_json(folder / _SETTINGS_FILE).get("max_seq_length") or _MAX_TOKENS
        self._tokenizer.enable_truncation(min(max_tokens, _MAX_TOKENS))
        self._tokenizer.enable_padding()
        self._pooling = _read_json(folder / _POOLING_FILE)
        exports = [folder / name for name in _ONNX_FILES if (folder / name).is_file()]
        self._encode = _load_onnx(exports[0]) if exports else _load_with_torch(model)

    def embed(self, texts: list[str]) -> Floats:
        """One vector of length 1 for each text."""
        encoded = self._tokenizer.encode_batch([t.encode(errors="replace").decode() for t in texts])
        ids = np.array([each.ids for each in encoded], np.int64)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        tokens = self._encode({"input_ids": ids, "attention_mask": mask})
        if self._pooling.get("pooling_mode_cls_token"):
            vectors = tokens[:, 0]
        elif self._pooling.get("pooling_mode_lasttoken"):
            vectors = tokens[np.arange(len(texts)), mask.sum(axis=1) - 1]
        else:
            vectors = (tokens * mask[:, :, None]).sum(axis=1)
        return normalize(vectors).astype(np.float32)


def normalize(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def _load_onnx(path: Path) -> Encoder:
    require_packages(["onnxruntime"], "embeddings", "--embeddings")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reports to its maker unless this is set first.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Threads that spin between rows would take the cores of a language model on this machine.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def encode(inputs: dict[str, NDArray[np.int64]]) -> Floats:
        known = inputs | {"token_type_ids": np.zeros_like(inputs["input_ids"])}
        return session.run(None, {name: known[name] for name in names if name in known})[0]

    return encode


def _load_with_torch(model: str) -> Encoder:
    """For a model that was never exported, such as one's own fine-tune."""
    require_packages(["torch", "transformers"], "transformers", f"{model}, with no ONNX file,")
    import torch
    from transformers import AutoModel

    folder = _fetch(model, ["config.json", "model*.safetensors*"])
    network = AutoModel.from_pretrained(folder, use_safetensors=True, dtype=torch.float32)

    def encode(inputs: dict[str, NDArray[np.int64]]) -> Floats:
        with torch.inference_mode():
            tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
            return network(**tensors).last_hidden_state.numpy()

    return encode


def _fetch(model: str, patterns: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import constants, snapshot_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    hub_id = model if "/" in model else f"sentence-transformers/{model}"
    return Path(snapshot_download(hub_id, allow_patterns=patterns))


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}


def load_embedder(model: str) -> Embedder:
    try:
        embedder = Embedder(model)
        embedder.embed(["Does it run?"])
    except SetupError:
        raise
    except Exception as error:  # The hub and the runtimes share no narrower class.
        raise SetupError(f"cannot load the embedding model {model}: {error}") from error
    return embedder
