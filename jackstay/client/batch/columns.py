"""A batch's results as the columns of a table."""

import json
from dataclasses import dataclass
from typing import Any

from jackstay.client.batch.results import Answer, Result
from jackstay.client.batch.values import from_json, pointer_to, to_json


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    properties: list[str]
    """The top-level properties of the guide's schema."""
    is_guided: bool
    format_version: int
    """The journal format that the table was begun in. A table keeps its columns."""

    @property
    def names(self) -> list[str]:
        """`index`, the input's columns, then the result's."""
        ours = [
            "output",
            *(f"output.{name}" for name in self.properties),
            *self._details(Answer("null")),
            "error",
        ]
        taken = {"index", *ours}
        theirs = []
        for name in self.inputs:
            while name in taken:
                name = f"input.{name}"
            taken.add(name)
            theirs.append(name)
        return ["index", *theirs, *ours]

    def cells(self, result: Result) -> list[Any]:
        error, answer = result.error, result.answer or Answer("null")
        if not isinstance(result.input, dict):
            error = f"{error}; it reads: {to_json(result.input)}"
        parse = json.loads if self.format_version == 1 else from_json
        output = parse(answer.output_json)
        return [
            result.index,
            *_pick(result.input, self.inputs),
            answer.output_json if isinstance(output, dict | list) else output,
            *_pick(output, self.properties),
            *self._details(answer).values(),
            error,
        ]

    def _details(self, answer: Answer) -> dict[str, Any]:
        if self.format_version == 1:
            return {}
        if not self.is_guided:
            return {"finish_reason": answer.details.get("finish_reason")}
        by_field = answer.field_confidence or {}
        return {
            "confidence": answer.confidence,
            **{f"confidence.{name}": by_field.get(pointer_to(name)) for name in self.properties},
        }


def _pick(value: Any, names: list[str]) -> list[Any]:
    return [value.get(name) if isinstance(value, dict) else None for name in names]
