"""A model's tokenizer, with the facts about its tokens that every other part must agree on."""

import json
import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from jackstay.errors import RequestError, SetupError
from jackstay.models.tool_prompt import spell_out_tools

Json = dict[str, Any]

# A Unicode noncharacter. Inside the name of a special token it makes the name plain text.
_ESCAPE = "\ufdd0"
# A character that merges with no other, to stand where SentencePiece would add a space.
_ANCHOR = "\x02"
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
        declared = [self.hf.eos_token_id, generation.get("eos_token_id"), model.get("eos_token_id")]
        ends = [id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids])]
        self.end_token_ids: tuple[int, ...] = tuple(
            dict.fromkeys(id_ for id_ in ends if id_ is not None)
        )
        """Every token that ends a reply, the tokenizer's own first."""
        self.num_logits: int = model["vocab_size"]
        self.special_token_ids: dict[str, int] = {
            token.content: id_
            for id_, token in self._backend.get_added_tokens_decoder().items()
            if token.special or id_ in self.end_token_ids
        }
        self._special_token = re.compile("|".join(map(re.escape, self.special_token_ids)) or "(?!)")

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
        anchor = _ANCHOR if self.adds_leading_space else ""
        return _encode(self._backend, anchor + text)[len(_encode(self._backend, anchor)) :]

    def encode_chat(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        reply_prefix: str = "",
        may_think: bool = True,
    ) -> list[int]:
        """Encode a chat up to where the assistant writes.

        Only the template makes special tokens: those that are typed in a message stay text.
        """
        text = self.render_chat(self._escape(messages), self._escape(tools), may_think)
        text += self._escape(reply_prefix)
        return _encode(self._escaping_backend if _ESCAPE in text else self._backend, text)

    def render_chat(
        self, messages: list[Json], tools: list[Json] | None = None, may_think: bool = True
    ) -> str:
        if not self.hf.chat_template:
            raise RequestError(
                "This model has no chat template, so it cannot take `messages`. "
                "Send a plain prompt (`text_input`, or --raw)."
            )
        if "tools" not in self.hf.get_chat_template(tools=tools or None):
            messages, tools = spell_out_tools(messages, tools), None
        # The switch of models that can answer with or without thinking. Others do not read it.
        switch = {} if may_think else {"enable_thinking": False}
        try:
            return self.hf.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **switch
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The model's chat template refused `messages`: {error}") from None

    @cached_property
    def _start_token(self) -> str | None:
        """The start token, if encoding adds it."""
        return self.hf.bos_token if _encode(self._backend, "", True) else None

    def _escape(self, value: Any) -> Any:
        match value:
            case str():
                return self._special_token.sub(lambda m: m[0][0] + _ESCAPE + m[0][1:], value)
            case list():
                return [self._escape(item) for item in value]
            case dict():
                return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value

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
