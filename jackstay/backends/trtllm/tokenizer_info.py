"""`xgrammar_tokenizer_info.json`, from which TensorRT-LLM's C++ runtime builds its masks."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from jackstay.errors import SetupError
from jackstay.models.cache import Recipe, build_once
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.tokenizer import Tokenizer

FILE_NAME = "xgrammar_tokenizer_info.json"
_FORMAT = 1
_SAMPLE = '{"text": "café 天気 🙂", "numbers": [-0.5, 42]}\n'


class TokenizerInfo(TypedDict):
    encoded_vocab: list[str]
    tokenizer_str: str
    stop_token_ids: list[int]


def describe_tokenizer(tokenizer: Tokenizer) -> TokenizerInfo:
    """For our runtimes. A grammar stops at any end token, so each must end the request, as its
    `end_id` or as a stop word: one that went on after that would fail the whole batch.
    """
    return _describe(tokenizer.hf, tokenizer.end_token_ids, tokenizer.num_logits)


def describe_for_ensemble(checkpoint: Checkpoint) -> TokenizerInfo:
    """For NVIDIA's own ensemble, which ends a request at the tokenizer's end token alone."""
    with _loading(checkpoint):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code, local_files_only=True
        )
    has_config = (checkpoint.folder / "config.json").exists()
    return _describe(
        tokenizer,
        [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        checkpoint.text_config.get("vocab_size") if has_config else None,
    )


def write_tokenizer_info(info: TokenizerInfo, output_dir: Path) -> Path:
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / FILE_NAME).write_text(json.dumps(info), encoding="utf-8")
    return output_dir / FILE_NAME


def build_tokenizer_info(checkpoint: Checkpoint) -> Path:
    """The file for our runtimes, from the build cache."""

    def make(output: Path, _scratch: Path) -> None:
        with _loading(checkpoint):
            tokenizer = Tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
        info = describe_tokenizer(tokenizer)
        _check_spelling(tokenizer, info)
        write_tokenizer_info(info, output)

    recipe = Recipe(
        kind="tokenizer-info",
        model=checkpoint.hub_id or checkpoint.name,
        revision=checkpoint.tokenizer_revision,
        settings={"format": _FORMAT, "remote_code": checkpoint.trust_remote_code},
    )
    return build_once(recipe, make) / FILE_NAME


def _describe(tokenizer: Any, stop_ids: Sequence[int], num_logits: int | None) -> TokenizerInfo:
    name = tokenizer.name_or_path
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(f"TensorRT-LLM's guides need a fast tokenizer (tokenizer.json) in {name}.")
    if not stop_ids:
        raise SetupError(
            f"{name} names no end token, so no guided reply could end. "
            "Set eos_token in its tokenizer_config.json."
        )
    # A token's place in the list is its id. xgrammar never allows the empty ones that fill gaps,
    # and refuses a list that is longer than the logits.
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    vocab = [tokens.get(id_, "") for id_ in range(max(tokens) + 1)][:num_logits]
    if max(stop_ids) >= len(vocab):
        raise SetupError(f"The end token {max(stop_ids)} of {name} is outside its vocabulary.")
    return TokenizerInfo(
        encoded_vocab=vocab,
        tokenizer_str=tokenizer.backend_tokenizer.to_str(),
        stop_token_ids=list(stop_ids),
    )


def _check_spelling(tokenizer: Tokenizer, info: TokenizerInfo) -> None:
    """xgrammar reads tokens as plain text unless it finds one of two decoders at the top level."""
    decoder = json.loads(info["tokenizer_str"])["decoder"] or {}
    kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if not kinds & {"ByteLevel", "ByteFallback"} or _SAMPLE.encode() != b"".join(
        tokenizer.token_bytes[id_] for id_ in tokenizer.encode_continuation(_SAMPLE)
    ):
        raise SetupError(
            f"Guides would misread the tokens of {tokenizer.checkpoint_dir}: a sample text does "
            "not come back byte for byte. They need a byte-level or a byte-fallback tokenizer."
        )


@contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"Reading a tokenizer needs {error.name}. Install jackstay with its `server` extra."
        ) from error
    except Exception as error:  # The tokenizers library raises nothing narrower.
        if "trust_remote_code" in str(error):
            raise checkpoint.remote_code_error() from error
        raise SetupError(f"Cannot load the tokenizer of {checkpoint.name}: {error}") from error
