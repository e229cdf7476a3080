"""Picking a choice from scores, and correcting the model's bias toward some choices."""

import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jackstay.client.batch.labelling.embeddings import Floats
from jackstay.client.batch.labelling.weights import log_softmax
from jackstay.client.batch.results import Answer, Result, round_probability

_MIN_ROWS_PER_CHOICE = 3
"""With fewer, a choice's mean score says more about these rows than about the model."""


def pick_best(scores: Floats, choices: list[str]) -> Answer:
    logprobs = log_softmax(scores)
    best = int(logprobs.argmax())
    confidence = round_probability(np.exp(logprobs[best]))
    return Answer(json.dumps(choices[best], ensure_ascii=False), confidence)


def describe_assumption(num_rows: int, num_choices: int) -> str:
    assumption = "calibration assumes that the choices are about equally common among the rows"
    if num_rows >= _MIN_ROWS_PER_CHOICE * num_choices:
        return assumption
    return f"{assumption}, and {num_rows:,} rows are too few to show a bias among {num_choices:,}"


def calibrate(results: Callable[[], Iterable[Result]], choices: list[str]) -> Iterator[Result]:
    """Pick each row's choice again, after subtracting each choice's mean score over all rows."""
    total, count = np.zeros(len(choices)), 0
    for result in results():
        if result.answer:
            total += np.array(result.answer.model_scores)
            count += 1
    bias = total / count if count > 1 else 0  # One row would only cancel itself.
    for result in results():
        if answer := result.answer:
            scores = np.array(answer.model_scores) - bias + np.array(answer.vote_scores or 0)
            result = result._replace(answer=pick_best(scores, choices))
        yield result
