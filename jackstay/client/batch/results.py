"""What a batch finds out about one row."""

from typing import Any, NamedTuple


class Answer(NamedTuple):
    output_json: str
    """JSON as the model wrote it: a float might round a number to one that breaks the guide."""
    confidence: float | None = None
    field_confidence: dict[str, float] | None = None
    """By JSON pointer."""
    quotes: dict[str, Any] | None = None
    """By JSON pointer, where each quote starts and ends in its source."""
    cut_at: int | None = None
    """The token limit at which free text was cut."""
    model_scores: list[float] | None = None
    """Kept for calibration: the model's log-probability of each choice, times its weight."""
    vote_scores: list[float] | None = None
    """The same for the vote of the examples."""

    @property
    def details(self) -> dict[str, Any]:
        """What a row shows beside its output."""
        details = {
            "confidence": self.confidence,
            "field_confidence": self.field_confidence or None,
            "quotes": self.quotes,
            "finish_reason": None if self.cut_at is None else "length",
        }
        return {name: value for name, value in details.items() if value is not None}


class Result(NamedTuple):
    index: int  # type: ignore[assignment]
    input: Any
    answer: Answer | None
    error: str | None


def round_probability(probability: float) -> float:
    return float(f"{probability:.6g}")
