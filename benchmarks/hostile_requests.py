"""Requests that would end a server, or starve its other clients, if they could."""

import json
from typing import Any

from jackstay.types import Request

TINY = Request(
    text_input="Is water wet? Answer:",
    guided_decoding_guide_type="choice",
    guided_decoding_guide='["yes", "no"]',
    max_tokens=4,
)


def _guided(kind: str, guide: str, num_sequences: int, **inputs: Any) -> Request:
    return Request(
        text_input="Tell a long story about",
        guided_decoding_guide_type=kind,
        guided_decoding_guide=guide,
        num_return_sequences=num_sequences,
        **inputs,
    )


def _make_recursive_schema() -> str:
    """Checking its one instance visits the innermost array 2**40 times."""
    twice = {"items": {"allOf": [{"$ref": "#/$defs/twice"}, {"$ref": "#/$defs/twice"}]}}
    nested = json.loads("[" * 40 + "]" * 40)
    return json.dumps({"const": nested, "$ref": "#/$defs/twice", "$defs": {"twice": twice}})


COSTLY_CHECKS = {
    "stop words at every token": _guided(
        "regex", "a{16000}", 128, stop_words=["a", "aa", "aaa", "aaaa"]
    ),
    "recursive schema": _guided("json_schema", _make_recursive_schema(), 32),
    "backtracking at stop words": _guided(
        "regex", r"([\w.]{1,30} ?){1,50}\.", 12, stop_words=[" "], temperature=1, seed=1
    ),
}
COSTLY_STEPS = {
    "prompt of 8,000 tokens": Request(text_input="one two three four " * 2000, max_tokens=8),
    "64 endless sequences": Request(text_input="Go:", num_return_sequences=64, end_id=-1),
    "slow masks": _guided("ebnf_grammar", 'root ::= root root root | [ -~] | ""', 128),
}
ABANDONED = Request(text_input="Go:", num_return_sequences=128, end_id=-1)
"""Eight of these fill the queue."""
