"""A model's tokenizer, with the facts about its tokens that every other part must agree on."""

import json
from pathlib import Path
from typing import Any


class Tokenizer:
    def __init__(self, checkpoint_dir: Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        self.checkpoint_dir = checkpoint_dir
        self.hf = AutoTokenizer.from_pretrained(
            checkpoint_dir, trust_remote_code=trust_remote_code, local_files_only=True
        )
        model = _read_config(checkpoint_dir / "config.json")
        model = {**model, **model.get("text_config", {})}
        generation = _read_config(checkpoint_dir / "generation_config.json")
        declared = [self.hf.eos_token_id, generation.get("eos_token_id"), model.get("eos_token_id")]
        ends = [id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids])]
        self.end_token_ids: tuple[int, ...] = tuple(
            dict.fromkeys(id_ for id_ in ends if id_ is not None)
        )
        """Every token that ends a reply, the tokenizer's own first."""
        self.num_logits: int = model["vocab_size"]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.hf.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


def _read_config(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
