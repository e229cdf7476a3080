"""`xgrammar_tokenizer_info.json`, from which TensorRT-LLM's C++ runtime builds its masks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from jackstay.errors import SetupError
from jackstay.tokenizer import Tokenizer

FILE_NAME = "xgrammar_tokenizer_info.json"
FORMAT = 1


class TokenizerInfo(TypedDict):
    encoded_vocab: list[str]
    tokenizer_str: str
    stop_token_ids: list[int]


def describe_tokenizer(
    tokenizer: Tokenizer, stop_token_ids: Sequence[int] | None = None
) -> TokenizerInfo:
    """By default a grammar stops at any of the model's end tokens.

    Every stop token must end the request, as its `end_id` or as a stop word: a request that
    outlives its grammar fails the whole batch.
    """
    stops = list(tokenizer.end_token_ids if stop_token_ids is None else stop_token_ids)
    if not stops:
        raise SetupError(
            f"{tokenizer.checkpoint_dir} names no end token, so no guided reply could end. "
            "Set eos_token in its tokenizer_config.json."
        )
    # A token's place in the list is its id. xgrammar never allows the empty ones that fill gaps.
    tokens = {id_: token for token, id_ in tokenizer.hf.get_vocab().items()}
    size = min(max(tokens) + 1, tokenizer.num_logits)
    if max(stops) >= size:
        raise SetupError(
            f"The end token {max(stops)} of {tokenizer.checkpoint_dir} is outside its vocabulary."
        )
    return TokenizerInfo(
        encoded_vocab=[tokens.get(id_, "") for id_ in range(size)],
        tokenizer_str=tokenizer.hf.backend_tokenizer.to_str(),
        stop_token_ids=stops,
    )


def write_tokenizer_info(info: TokenizerInfo, output_dir: Path) -> Path:
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / FILE_NAME).write_text(json.dumps(info), encoding="utf-8")
    return output_dir / FILE_NAME
