"""Requests through Triton to a real model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from jackstay.types import MODEL_NAMES
from tests.server.front_door import post
from tests.server.scripted import guided, user

COUNT = {"text_input": "1, 2, 3, 4,", "max_tokens": 12}
STORY = {"text_input": "Once upon a time", "max_tokens": 12}


def chat(content, **inputs):
    return {"messages": json.dumps(user(content)), **inputs}


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_streamed_pieces_add_up_to_the_whole_reply(server, model):
    body = {"text_input": "🙂 天気 " * 6, "max_tokens": 16, "id": "mine"}
    post(server, {**body, "max_tokens": 1})  # So that both find the same in the prefix cache.
    whole, streamed = (post(server, body, stream, model) for stream in (False, True))
    assert whole.text == streamed.text
    assert not whole.text.isascii()
    for last in (whole.last, streamed.last):
        assert (last["finish_reason"], last["num_output_tokens"]) == ("length", 16)


@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.parametrize(
    ("inputs", "named"),
    [
        ({"temprature": 1}, "temprature"),
        ({"parameters": {"random_seed": 1}}, "random_seed"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"text_input": "word " * 10**4}, "text_input"),
        ({"text_input": "word " * 10**6}, "text_input"),
        (guided("regex", "a" * 5 * 2**20), "guide"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_input(server, model, stream, inputs, named):
    answer = post(server, {"text_input": "Hi", **inputs}, stream, model)
    assert answer.status == 400
    assert named in answer.error


def test_sampling_is_fresh_unless_seeded(server):
    hot = {**STORY, "temperature": 1.5}
    assert post(server, hot).text != post(server, hot).text
    assert post(server, {**hot, "seed": 3}).text == post(server, {**hot, "seed": 3}).text


def test_several_sequences_come_in_one_response(server):
    answer = post(server, {**STORY, "temperature": 1.5, "seed": 3, "num_return_sequences": 3})
    assert answer.last["sequence_index"] == [0, 1, 2]
    assert len(set(answer.last["text_output"])) == 3


def test_stop_words_are_matched_on_text(server, stream):
    answer = post(server, {**COUNT, "stop_words": ["never", ", 7"]}, stream)
    assert (answer.text, answer.last["finish_reason"]) == (" 5, 6", "stop")


def test_a_bad_word_is_not_written(server):
    body = {"text_input": "The capital of France is", "max_tokens": 4}
    assert "Paris" in post(server, body).text
    assert "Paris" not in post(server, {**body, "bad_words": ["Paris"]}).text


def test_a_chat_ends_by_itself_but_not_before_min_tokens(server):
    body = chat("What is the capital of France? Answer in one word.", max_tokens=24)
    assert post(server, body).last["num_output_tokens"] < 20
    assert post(server, {**body, "min_tokens": 20}).last["num_output_tokens"] >= 20
    assert post(server, {**body, "end_id": -1}).last["num_output_tokens"] == 24


@pytest.mark.parametrize("engine", ["llguidance", "xgrammar"])
@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        (guided("choice", ["yes", "no"]), "yes|no"),
        (guided("regex", r"\w{3}\d"), r"\w{3}\d"),
        (guided("ebnf_grammar", 'root ::= "(" [0-9] ")"'), r"\(\d\)"),
        (guided("json_schema", {"type": "array", "items": {"const": 1}, "maxItems": 2}), ".*"),
    ],
)
def test_both_engines_guide(server, engine, guide, pattern):
    answer = post(server, chat("Is snow white?", grammar_engine=engine, **guide))
    assert re.fullmatch(pattern, answer.text, re.ASCII)


def test_a_lark_grammar(server):
    grammar = guided("lark", 'start: "sum: " DIGIT "+" DIGIT\nDIGIT: /[0-9]/')
    assert re.fullmatch(r"sum: \d\+\d", post(server, chat("Write a sum.", **grammar)).text)


def test_a_loose_mask_is_retried_into_a_valid_reply(server, stream):
    body = {"text_input": "My pet is a", **guided("regex", " [a-z]{3}")}
    favourite = post(server, body).text
    answer = post(server, body | guided("regex", f" [a-z]{{3}}(?<!{favourite})"), stream)
    assert re.fullmatch(" [a-z]{3}", answer.text)
    assert (answer.text != favourite, answer.last["num_attempts"] > 1) == (True, True)


def test_thinking_comes_apart_from_the_guided_answer(server, stream):
    body = chat("What is six plus three?", thinking_budget=10, **guided("regex", r"\d"))
    answer = post(server, body, stream)
    assert re.fullmatch(r"\d", answer.text)
    assert len("".join(event.get("reasoning_output", "") for event in answer.events)) > 10


def test_requests_that_run_together_keep_their_own_guides(server):
    def ask(number):
        guide = guided("regex", f"[a-z]{{4}}-{number}") if number % 4 else {}
        return post(server, {**STORY, **guide}).text

    with ThreadPoolExecutor(12) as threads:
        for number, text in enumerate(threads.map(ask, range(12))):
            assert bool(re.fullmatch(f"[a-z]{{4}}-{number}", text)) == bool(number % 4)
