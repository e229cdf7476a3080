"""A model's tokenizer, with the facts about its tokens that every other part must agree on."""

import json
import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from jackstay.errors import SetupError

Json = dict[str, Any]

# A Unicode noncharacter. Inside the name of a special token it makes the name plain text.
_ESCAPE = "\ufdd0"
# A character that merges with no other, to stand where SentencePiece would add a space.
_ANCHOR = "\x02"
_PROBE_ANSWER = "ProbeAnswer"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# Without torch, transformers warns on import that it has only tokenizers. We need no more.
logging.getLogger("transformers").addFilter(lambda record: "only tokenizers" not in str(record.msg))


class Tokenizer:
    def __init__(self, checkpoint_dir: Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        self.checkpoint_dir = checkpoint_dir
        self.hf = AutoTokenizer.from_pretrained(
            checkpoint_dir, trust_remote_code=trust_remote_code, local_files_only=True
        )
        if not hasattr(self.hf, "backend_tokenizer"):
            raise SetupError(f"{checkpoint_dir} needs a fast tokenizer (tokenizer.json).")
        self._backend = self.hf.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()

        model = _read_config(checkpoint_dir / "config.json")
        model = {**model, **model.get("text_config", {})}
        generation = _read_config(checkpoint_dir / "generation_config.json")
        self.num_logits: int = model["vocab_size"]
        declared = [self.hf.eos_token_id, generation.get("eos_token_id"), model.get("eos_token_id")]
        ends = [id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids])]
        self.end_token_ids: tuple[int, ...] = tuple(
            dict.fromkeys(id_ for id_ in (*ends, self._find_turn_end()) if id_ is not None)
        )
        """Every token that ends a reply, the tokenizer's own first."""
        self.special_token_ids: dict[str, int] = {
            token.content: id_
            for id_, token in self._backend.get_added_tokens_decoder().items()
            if token.special or id_ in self.end_token_ids
        }
        names = sorted(self.special_token_ids, key=len, reverse=True)
        self.special_token_pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id adds to a text: nothing for special tokens, end tokens and padding."""
        vocab = self._backend.get_vocab(with_added_tokens=True)
        decoder = self._backend.decoder
        steps = list(_steps(json.loads(decoder.__getstate__()))) if decoder else []
        if "ByteLevel" in steps:
            spell = _spell_byte_level
        elif "Replace" in steps or "Metaspace" in steps:
            spell = _spell_sentencepiece
        else:
            raise SetupError(
                f"The tokenizer of {self.checkpoint_dir} is neither byte-level nor SentencePiece."
            )
        table = [b""] * max(self.num_logits, max(vocab.values()) + 1)
        for token, id_ in vocab.items():
            table[id_] = spell(token)
        for id_ in (*self.special_token_ids.values(), *self.end_token_ids):
            table[id_] = b""
        return table

    @cached_property
    def token_bytes_with_specials(self) -> list[bytes]:
        """The same, but that a special token adds its name."""
        table = list(self.token_bytes)
        for name, id_ in self.special_token_ids.items():
            table[id_] = name.encode()
        return table

    @cached_property
    def adds_leading_space(self) -> bool:
        """Whether a text is encoded as if it began with a space, as SentencePiece does."""
        return self.token_bytes[self.encode("a", add_special_tokens=False)[0]].startswith(b" ")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encode a raw prompt. One that spells out the start token gets no second one."""
        if add_special_tokens and self._start_token and text.startswith(self._start_token):
            add_special_tokens = False
        return _encode(self._backend, text, add_special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other text, so that the tokens spell exactly this."""
        return self._encode_after_text(self._backend, text)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, in whose strings the names of special tokens are plain text."""
        match value:
            case str():
                return self.special_token_pattern.sub(lambda m: m[0][0] + _ESCAPE + m[0][1:], value)
            case list():
                return [self.escape(item) for item in value]
            case dict():
                return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode_escaped(self, text: str, is_continuation: bool = False) -> list[int]:
        """Encode text in which special tokens are tokens, but for those that `escape` has seen."""
        backend = self._escaping_backend if _ESCAPE in text else self._backend
        return self._encode_after_text(backend, text) if is_continuation else _encode(backend, text)

    def _encode_after_text(self, backend: Any, text: str) -> list[int]:
        anchor = _ANCHOR if self.adds_leading_space else ""
        return _encode(backend, anchor + text)[len(_encode(backend, anchor)) :]

    def _find_turn_end(self) -> int | None:
        """The token with which the chat template closes an answer. Fine-tunes often leave it out
        of their configs.
        """
        added = self.hf.get_added_vocab()
        question = {"role": "user", "content": "Hello"}
        chat = [question, {"role": "assistant", "content": _PROBE_ANSWER}]
        # Some templates close an answer only once another message follows.
        for messages in (chat, [*chat, question]):
            try:
                text = self.hf.apply_chat_template(messages, tokenize=False)
            except Exception:  # There is no template, or it is a program that may raise anything.
                return None
            if rest := text.partition(_PROBE_ANSWER)[2].lstrip():
                name = max(filter(rest.startswith, added), key=len, default=None)
                return added[name] if name and added[name] < self.num_logits else None
        return None

    @cached_property
    def _start_token(self) -> str | None:
        """The start token, if encoding adds it."""
        return self.hf.bos_token if _encode(self._backend, "", True) else None

    @cached_property
    def _escaping_backend(self) -> Any:
        """A copy that looks for special tokens first and drops the escapes afterwards."""
        spec = json.loads(self._backend.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self.special_token_ids
        drop = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [drop, spec["normalizer"]] if spec["normalizer"] else [drop]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return self._backend.from_str(json.dumps(spec))


def _encode(backend: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, this call releases the GIL and tracks no offsets.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _read_config(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _steps(decoder: Json) -> Iterator[str]:
    yield decoder["type"]
    for step in decoder.get("decoders", ()):
        yield from _steps(step)


def _byte_level_alphabet() -> dict[str, int]:
    """Visible Latin-1 characters stand for themselves, and U+0100 onwards for the other bytes."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = (byte for byte in range(256) if byte not in visible)
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


_BYTE_OF = _byte_level_alphabet()


def _spell_byte_level(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # Added tokens are stored as plain text.
        return token.encode()


def _spell_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
