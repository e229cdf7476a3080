"""Tallies of one field's values against the right ones. They do not grow with the rows."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_MAX_UNDECLARED_LABELS = 30
_MAX_UNDECLARED_LABEL_CHARS = 60
_CONFIDENCE_STEPS = 10_000


class LabelScore(NamedTuple):
    precision: float | None
    """The share of right ones among the rows that were given this label. None if none was."""
    recall: float | None
    """The share that were given it, among the rows that have it as their right answer."""
    num_gold: int


class Cutoff(NamedTuple):
    """The rows whose confidence is at least `confidence`."""

    confidence: float
    share: float
    accuracy: float


class FieldMetrics:
    def __init__(self, labels: Iterable[str] = ()) -> None:
        """`labels` are those that the guide declares for this field."""
        self.labels = list(dict.fromkeys(labels))
        self.counts: Counter[str] = Counter()
        """How many rows got each value."""
        self.confusion: Counter[tuple[str, str]] = Counter()
        """How many rows have each pair of a right answer and a given one."""
        self.num_judged = 0
        self.num_right = 0
        self._is_free_text = False
        self._judged_by_confidence: Counter[int] = Counter()
        self._right_by_confidence: Counter[int] = Counter()

    def count(self, given: str) -> None:
        if self._may_be_label(given):
            self.counts[given] += 1

    def judge(self, gold: str, given: str, confidence: float | None) -> None:
        self.num_judged += 1
        self.num_right += gold == given
        if self._may_be_label(gold):
            self.confusion[gold, given] += 1
        if confidence is not None:
            step = math.floor(round(confidence * _CONFIDENCE_STEPS, 6))
            self._judged_by_confidence[step] += 1
            self._right_by_confidence[step] += gold == given

    @property
    def has_labels(self) -> bool:
        """Whether the guide declares labels, or a few short values keep coming back."""
        return bool(self.labels) or 0 < 2 * len(self.counts) <= self.counts.total()

    @property
    def accuracy(self) -> float | None:
        return _divide(self.num_right, self.num_judged)

    @property
    def label_scores(self) -> dict[str, LabelScore]:
        num_gold, num_given = Counter[str](), Counter[str]()
        for (gold, given), count in self.confusion.items():
            num_gold[gold] += count
            num_given[given] += count
        return {
            label: LabelScore(
                _divide(self.confusion[label, label], num_given[label]),
                _divide(self.confusion[label, label], num_gold[label]),
                num_gold[label],
            )
            for label in sorted(num_gold.keys() | (num_given.keys() & self.counts.keys()))
        }

    @property
    def cutoffs(self) -> list[Cutoff]:
        """What each threshold keeps, from the highest down."""
        cutoffs, num_kept, num_right = [], 0, 0
        for step, count in sorted(self._judged_by_confidence.items(), reverse=True):
            num_kept += count
            num_right += self._right_by_confidence[step]
            share = num_kept / self.num_judged
            cutoffs.append(Cutoff(step / _CONFIDENCE_STEPS, share, num_right / num_kept))
        return cutoffs

    def _may_be_label(self, value: str) -> bool:
        """Once a field turns out to hold free text, its values are no longer kept."""
        is_varied = (
            len(value) > _MAX_UNDECLARED_LABEL_CHARS
            or len(self.counts) > _MAX_UNDECLARED_LABELS
            or len(self.confusion) > _MAX_UNDECLARED_LABELS**2
        )
        if is_varied and not self.labels:
            self._is_free_text = True
            self.counts.clear()
            self.confusion.clear()
        return not self._is_free_text


def _divide(part: int, whole: int) -> float | None:
    return part / whole if whole else None
