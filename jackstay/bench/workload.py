"""A workload file: one JSON request a line."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from jackstay import types
from jackstay.errors import GuideError, SetupError
from jackstay.guides import Guide

_TIMEOUT_S = 600


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    role: str
    content: str


class Row(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str | int | None = None
    messages: tuple[Message, ...] = Field(min_length=1)
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    max_tokens: PositiveInt = 256
    gold: Any = None
    """The right reply or, for an object, the right values of the keys that are graded."""
    accepted_arguments: dict[str, list[Any]] | None = None
    """The right values of each argument of a call; "" means that it may be absent."""

    @cached_property
    def guide(self) -> Guide | None:
        return None if self.schema_ is None else Guide.json_schema(self.schema_)

    @property
    def is_graded(self) -> bool:
        return self.gold is not None or self.accepted_arguments is not None

    def to_request(self, tag: str) -> types.Request:
        """A greedy request whose first message begins with `tag`."""
        messages = [message.model_dump() for message in self.messages]
        messages[0]["content"] = tag + messages[0]["content"]
        return types.Request(
            messages=json.dumps(messages),
            max_tokens=self.max_tokens,
            temperature=0,
            timeout_s=_TIMEOUT_S,
            guided_decoding_guide_type=self.guide.kind if self.guide else None,
            guided_decoding_guide=self.guide.source if self.guide else None,
            allow_truncation=True if self.guide else None,
        )


@dataclass(frozen=True)
class Workload:
    name: str
    rows: list[Row]

    @property
    def is_guided(self) -> bool:
        return any(row.guide for row in self.rows)

    @classmethod
    def read(cls, path: Path, limit: int | None = None) -> Self:
        """Keep the first `limit` rows. A repeated prompt is left out: a cache would serve it."""
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read the workload {path} as UTF-8 text: {error}") from None
        rows: dict[tuple[Message, ...], Row] = {}
        for number, line in enumerate(lines, start=1):
            if line.strip() and len(rows) != limit:
                row = _read_row(line, f"{path}, line {number}")
                rows.setdefault(row.messages, row)
        return cls(path.stem, list(rows.values()))


def _read_row(line: str, place: str) -> Row:
    try:
        row = Row.model_validate_json(line)
        _ = row.guide
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise SetupError(": ".join(filter(None, [place, field, first["msg"]]))) from None
    except GuideError as error:
        raise SetupError(f"{place}: {error}") from None
    return row
