"""Checkpoints with the shapes of real models and random weights, made without a network."""

import json
import random
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "135m": ("llama", (49152, 576, 1536, 30, 9, 3, 64), {}),
    "qwen3-0.6b": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128), {}),
    "gemma3-1b": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
    "llama-1b": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), {}),
    "llama-8b": ("llama", (128256, 4096, 14336, 32, 32, 8, 128), {}),
}
"""Each is a model type, its `_SIZES`, and further settings."""
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_random_model(shape: str, folder: Path, texts: list[str], device: torch.device) -> None:
    """Its tokenizer is trained on `texts`."""
    model_type, sizes, settings = SHAPES[shape]
    config = AutoConfig.for_model(
        model_type,
        **dict(zip(_SIZES, sizes, strict=True)),
        **settings,
        max_position_embeddings=4096,
        tie_word_embeddings=False,  # Tied random embeddings make a model repeat its last token.
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _save_tokenizer(folder, texts, config.vocab_size)


def _save_tokenizer(folder: Path, texts: list[str], size: int) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    # Random words fill the vocabulary, so that masks cost what they do with the real one.
    saved, rng = json.loads(tokenizer.to_str()), random.Random(0)
    vocabulary = saved["model"]["vocab"]
    while len(vocabulary) < size:
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))
        vocabulary.setdefault(word, len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": _TEMPLATE,
        "eos_token": "<|end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
