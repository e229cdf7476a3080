"""Several rows in one call, on a real server."""

import pytest

from jackstay.types import MODEL_NAMES
from tests.server.front_door import post

PROMPTS = ["The capital of Italy is", "The capital of Japan is"]


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_each_row_gets_what_it_would_get_alone(server, model):
    rows = zip(PROMPTS, [4, 1], strict=True)
    alone = [post(server, {"text_input": text, "max_tokens": size}).text for text, size in rows]
    body = {"text_input": PROMPTS, "max_tokens": [4, 1], "stop_words": ["zz", "yy"]}
    whole = post(server, body, model=model).last
    assert (whole["text_output"], whole["batch_index"]) == (alone, [0, 1])

    streamed = ["", ""]
    for event in post(server, body, stream=True, model=model).events:
        streamed[event["batch_index"]] += event["text_output"]
    assert streamed == alone


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"text_input": ["a", "b", "c"], "max_tokens": [1, 2]}, "max_tokens"),
        ({"text_input": ["a", ""], "max_tokens": 1}, "text_input"),
        ({"text_input": ["a"] * 65, "max_tokens": 1}, "64"),
        ({"text_input": "a" * 10**6, "max_tokens": [1] * 10**5}, "text_input"),
    ],
)
def test_a_bad_batch_is_refused_whole(server, body, named):
    answer = post(server, body)
    assert (answer.status, named in answer.error) == (400, True)
