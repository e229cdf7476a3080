"""The items of a response's output, and the events with which each begins, grows and ends."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from jackstay.frontends.http import Json
from jackstay.frontends.openai.replies import spell_quotes
from jackstay.types import CallPiece, QuoteSpan


def make_event(kind: str, **fields: Any) -> Json:
    return {"type": f"response.{kind}", **fields}


def make_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Item(ABC):
    id_prefix: ClassVar[str]

    def __init__(self) -> None:
        self.index = 0
        self.quotes: list[QuoteSpan] = []
        self._id = make_id(self.id_prefix)
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def begin(self) -> Iterator[Json]:
        yield make_event(
            "output_item.added", output_index=self.index, item=self.spell("in_progress")
        )

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._texts.append(text)
        self._logprobs += logprobs
        return self._make_delta(text, logprobs)

    def end(self, status: str) -> Iterator[Json]:
        yield make_event("output_item.done", output_index=self.index, item=self.spell(status))

    def spell(self, status: str) -> Json:
        fields = self._spell_fields(status == "in_progress")
        return {"id": self._id, "status": status, **fields, **spell_quotes(self.quotes)}

    @abstractmethod
    def _spell_fields(self, is_new: bool) -> Json: ...

    @abstractmethod
    def _make_delta(self, text: str, logprobs: list[Json]) -> Json: ...

    @property
    def _text(self) -> str:
        return "".join(self._texts)

    def _event(self, kind: str, **fields: Any) -> Json:
        return make_event(kind, item_id=self._id, output_index=self.index, **fields)


class Call(Item):
    id_prefix = "fc"

    def __init__(self, first: CallPiece) -> None:
        super().__init__()
        self._first = first

    def end(self, status: str) -> Iterator[Json]:
        if status == "completed":  # Clients take this event for leave to run the function.
            name = self._first["name"]
            yield self._event("function_call_arguments.done", arguments=self._text, name=name)
        yield from super().end(status)

    def _spell_fields(self, is_new: bool) -> Json:
        call = {"call_id": self._first["id"], "name": self._first["name"], "arguments": self._text}
        return {"type": "function_call", **call}

    def _make_delta(self, text: str, logprobs: list[Json]) -> Json:
        return self._event("function_call_arguments.delta", delta=text)


class _Text(Item):
    """An item whose content is one part of text."""

    part_type: ClassVar[str]
    fixed_fields: ClassVar[Json]

    def begin(self) -> Iterator[Json]:
        yield from super().begin()
        yield self._event("content_part.added", content_index=0, part=self._spell_part())

    def end(self, status: str) -> Iterator[Json]:
        done = {"content_index": 0, "text": self._text, **self._beside_text(self._logprobs)}
        yield self._event(f"{self.part_type}.done", **done)
        yield self._event("content_part.done", content_index=0, part=self._spell_part())
        yield from super().end(status)

    def _spell_fields(self, is_new: bool) -> Json:
        return {**self.fixed_fields, "content": [] if is_new else [self._spell_part()]}

    def _make_delta(self, text: str, logprobs: list[Json]) -> Json:
        delta = {"content_index": 0, "delta": text, **self._beside_text(logprobs)}
        return self._event(f"{self.part_type}.delta", **delta)

    def _spell_part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _beside_text(self, logprobs: list[Json]) -> Json:
        return {}


class Reasoning(_Text):
    id_prefix = "rs"
    part_type = "reasoning_text"
    fixed_fields: ClassVar[Json] = {"type": "reasoning", "summary": []}


class Message(_Text):
    id_prefix = "msg"
    part_type = "output_text"
    fixed_fields: ClassVar[Json] = {"type": "message", "role": "assistant"}

    def _spell_part(self) -> Json:
        return {**super()._spell_part(), "annotations": [], "logprobs": list(self._logprobs)}

    def _beside_text(self, logprobs: list[Json]) -> Json:
        return {"logprobs": logprobs}
