"""A success satisfies its guide, even when the runtime pays no heed to the masks."""

import pytest

from jackstay.config import Limits
from jackstay.errors import CheckFailedError, TruncatedError
from tests.server.scripted import guided

YEAR = guided("regex", r"\d+")
UNIQUE = guided("json_schema", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True})


def test_a_text_that_breaks_its_guide_is_never_a_success(scripted, stream):
    server = scripted("20x5")
    with pytest.raises(CheckFailedError):
        server.ask(stream=stream, **YEAR)
    assert not any(piece.finish_reason for piece in server.reply.pieces)
    assert server.metrics.failed_checks == 1


def test_a_cut_text_is_an_error_even_if_it_parses(scripted, stream):
    with pytest.raises(TruncatedError, match="max_tokens"):
        scripted("7777").ask(stream=stream, max_tokens=2, **YEAR)


@pytest.mark.parametrize(("guide", "text"), [(YEAR, "7777"), (UNIQUE, "[7777]")])
def test_a_cut_text_may_be_asked_for_and_is_then_marked(scripted, stream, guide, text):
    reply = scripted(text).ask(stream=stream, max_tokens=2, allow_truncation=True, **guide)
    assert (reply.text, reply.last.finish_reason) == (text[:2], "length")


def test_a_grammar_that_finishes_with_the_last_allowed_token_is_not_cut(scripted, stream):
    server = scripted("77777")
    server.runtime.takes_grammar_text = True
    reply = server.ask(stream=stream, max_tokens=4, **guided("regex", r"\d{1,4}"))
    assert (reply.text, reply.last.finish_reason) == ("7777", "stop")
    with pytest.raises(TruncatedError):
        server.ask(stream=stream, max_tokens=4, **guided("regex", r"\d{1,5}"))


def test_loose_masks_hold_the_text_and_try_again(scripted, stream):
    server = scripted("[1, 1]", "[2, 2]", "[1, 2]", pause_s=0.003)
    reply = server.ask(stream=stream, **UNIQUE)
    assert [piece.text_output for piece in reply.pieces] == ["[1, 2]"]
    assert reply.last.num_attempts == 3
    assert (server.metrics.retries, server.metrics.failed_checks) == (2, 2)


def test_a_repeated_key_is_never_a_success(scripted):
    server = scripted('{"a": 1, "a": 1}', '{"a": 1}')
    assert server.ask(**guided("json")).text == '{"a": 1}'
    with pytest.raises(CheckFailedError, match='repeats the key "a"'):
        scripted('{"a": 1, "a": 1}').ask(stream=True, **guided("json"))


def test_where_masks_let_a_listed_key_repeat_the_retry_keeps_the_listed_order(scripted, stream):
    schema = {"properties": {f"k{index}": {"type": "integer"} for index in range(70)}}
    server = scripted('{"k9": 1, "k2": 1, "k9": 1}', '{"k2": 1, "k9": 1}')
    reply = server.ask(stream=stream, **guided("json_schema", schema))
    assert (reply.text, reply.last.num_attempts) == ('{"k2": 1, "k9": 1}', 2)
    first, second = server.jobs
    assert first.guide.allows('{"k9": 1, "k2": 1}')
    assert second.guide.is_exact
    assert second.sampling == first.sampling


def test_exact_masks_stream_as_tokens_come(scripted):
    assert len(scripted("1987", pause_s=0.011).ask(stream=True, **YEAR).responses) > 2


def test_retries_are_bounded_repeatable_and_name_the_keyword(scripted, stream):
    server = scripted("[1, 1]", limits=Limits(max_attempts=3))
    for _ in range(2):
        with pytest.raises(CheckFailedError, match="uniqueItems"):
            server.ask(stream=stream, top_k=1, **UNIQUE)
        assert server.reply.responses == []
    first, second, third, *again = (job.sampling for job in server.jobs)
    assert again == [first, second, third]
    assert first.get("temperature", 0) == 0 < second["temperature"] < third["temperature"]
    assert (first["top_k"], second["top_k"]) == (1, 0)
    assert second["seed"] != third["seed"]


def test_a_retry_that_runs_on_is_just_another_failed_try(scripted):
    server = scripted("[1, 1]", "[" + "7" * 99, "[1]")
    assert server.ask(max_tokens=20, allow_truncation=True, **UNIQUE).text == "[1]"


def test_a_stop_word_inside_a_guided_text_is_passed_over(scripted, stream):
    reply = scripted('{"a": 1, "b": 2}').ask(stream=stream, stop_words=[",", "}"], **guided("json"))
    assert reply.text == '{"a": 1, "b": 2}'


def test_a_stop_word_counts_once_the_text_before_it_fits_the_guide(scripted, stream):
    numbers = guided("regex", r"\d(,\d){2,}")
    assert scripted("1,2,3,4,5").ask(stream=stream, stop_words=[","], **numbers).text == "1,2,3"


def test_a_guide_cannot_bring_a_bad_word_through(scripted, stream):
    pets = guided("choice", ["cat", "catfish"])
    assert (
        scripted("cat", "catfish").ask(stream=stream, bad_words=["cat"], **pets).text == "catfish"
    )
    with pytest.raises(CheckFailedError, match="bad_words"):
        scripted("cat").ask(stream=stream, bad_words=["cat"], **pets)


def test_one_failed_sequence_fails_the_request_and_stops_the_others(scripted, stream):
    server = scripted("7" * 200, "x")
    with pytest.raises(CheckFailedError):
        server.ask(stream=stream, num_return_sequences=2, **YEAR)
    assert server.metrics.output_tokens < 100
    assert (server.runtime.num_running, server.metrics.queue_depth) == (0, 0)


def test_sequences_keep_their_texts_apart(scripted, stream):
    reply = scripted("1111", "22", "333", pause_s=0.004).ask(
        stream=stream, num_return_sequences=3, **YEAR
    )
    texts = ["", "", ""]
    for piece in reply.pieces:
        texts[piece.sequence_index] += piece.text_output
    assert texts == ["1111", "22", "333"]
    assert {len(response) for response in reply.responses} == {1 if stream else 3}
