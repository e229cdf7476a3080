"""What a batch's results add up to: the count of each label and, with gold, the accuracy."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jackstay.client.batch.labelling.labels import find_labels
from jackstay.client.batch.labelling.metrics import FieldMetrics
from jackstay.client.batch.labelling.report_text import describe_accuracy, describe_counts
from jackstay.client.batch.results import Result
from jackstay.client.batch.values import pointer_to, to_text
from jackstay.guides import Guide

WHOLE = ""
"""The JSON pointer of a whole output."""

_FAILED = "(failed)"
_OBJECT = "(an object)"
_MAX_FIELDS = 200


@dataclass
class Report:
    fields: dict[str, FieldMetrics] = field(default_factory=dict)
    """By JSON pointer: "" is the whole output, and "/city" is a field of a JSON reply."""

    @property
    def accuracy(self) -> float | None:
        """Among the rows that have a right answer. A failed row counts as wrong."""
        return self.fields[WHOLE].accuracy if self.fields else None

    def describe_counts(self) -> str:
        return "\n".join(describe_counts(self.fields))

    def describe_accuracy(self) -> str:
        return "\n".join(describe_accuracy(self.fields))

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.describe_counts(), self.describe_accuracy()]))


def make_report(
    guide: Guide | None, results: Callable[[], Iterable[Result]], read_gold: Callable[[Any], Any]
) -> Report:
    """A field is judged if any row's gold has it. Where a row lacks it, it counts as null."""
    declared = find_labels(guide)
    judged: dict[str, None] = {}
    for result in results():
        if len(judged) < _MAX_FIELDS and (gold := read_gold(result.input)) is not None:
            judged |= dict.fromkeys(_flatten(gold))
    pointers = list({WHOLE: None} | judged)[:_MAX_FIELDS]
    fields = {pointer: FieldMetrics(declared.get(pointer, ())) for pointer in pointers}

    for result in results():
        answer = result.answer
        given = _flatten(json.loads(answer.output_json)) if answer else {}
        for pointer, value in given.items():
            if pointer not in fields and len(fields) < 2 * _MAX_FIELDS:
                fields[pointer] = FieldMetrics(declared.get(pointer, ()))
            if pointer in fields:
                fields[pointer].count(value)
        if (gold := read_gold(result.input)) is not None:
            _judge(fields, pointers, _flatten(gold), given, result)
    return Report(fields)


def _judge(
    fields: dict[str, FieldMetrics],
    pointers: list[str],
    gold: dict[str, str],
    given: dict[str, str],
    result: Result,
) -> None:
    answer = result.answer
    missing = "" if answer else _FAILED
    confidences = {WHOLE: answer.confidence, **(answer.field_confidence or {})} if answer else {}
    pairs = {pointer: (gold.get(pointer, ""), given.get(pointer, missing)) for pointer in pointers}
    for pointer in gold.keys() & pairs.keys() - given.keys():
        if any(value and at.startswith(f"{pointer}/") for at, value in given.items()):
            pairs[pointer] = gold[pointer], _OBJECT  # It has no leaf here, but it is not null.
    if len(pointers) > 1:  # A record is right when all of its judged fields are.
        pairs[WHOLE] = "right", "right" if all(a == b for a, b in pairs.values()) else "wrong"
    for pointer, (right, value) in pairs.items():
        fields[pointer].judge(right, value, confidences.get(pointer))


def _flatten(value: Any) -> dict[str, str]:
    return dict(_list_leaves(value, WHOLE))


def _list_leaves(value: Any, pointer: str) -> Iterator[tuple[str, str]]:
    """Objects are opened, and any other value is one text."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _list_leaves(each, pointer_to(key, pointer))
    else:
        yield pointer, to_text(_normalize(value)).strip()


def _normalize(value: Any) -> Any:
    """1.0 is 1, and the order of an object's keys does not matter."""
    if isinstance(value, dict):
        return {key: _normalize(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_normalize, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value
