"""Requests modelled on public bug reports, through Triton and a real model."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from tests.server.front_door import post

LINES = Path(__file__).with_name("guide_cases.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]


def is_valid(case, text):
    """Judged by libraries that the server does not use."""
    source = case["request"]["guided_decoding_guide"]
    match case["request"]["guided_decoding_guide_type"]:
        case "json":
            return isinstance(json.loads(text), dict | list)
        case "json_schema":
            return jsonschema.Draft202012Validator(json.loads(source)).is_valid(json.loads(text))
        case "choice":
            return text in json.loads(source)
    return re.fullmatch(case.get("oracle", source), text, re.ASCII) is not None


def judge(case, answer):
    if not answer.error:
        assert (answer.status, answer.last["finish_reason"]) == (200, "stop")
        return "valid" if is_valid(case, answer.text) else "invalid"
    # The first event of a stream fixes its status.
    assert answer.status == (400 if len(answer.events) == 1 else 200), answer.error
    if "[truncated]" in answer.error:
        assert "max_tokens" in answer.error
        return "length"
    assert re.search(r"\[(invalid_guide|check_failed)\]", answer.error), answer.error
    return "refused"


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_the_outcome_is_an_allowed_one(server, case, stream):
    answer = post(server, {"seed": 1, **case["request"]}, stream)
    assert judge(case, answer) in case["expect"].split("_or_"), answer
