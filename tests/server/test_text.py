"""From tokens to the text of a reply."""

import asyncio
import random

import pytest

from jackstay.core.detokenizer import Detokenizer
from jackstay.core.runtime import Update
from tests.server.scripted import guided, spell, user

BYTES = [bytes([byte]) for byte in range(256)]


def cut_at_first_stop(text, words):
    for end in range(len(text) + 1):
        if lengths := [len(word) for word in words if text[:end].endswith(word)]:
            return text[: end - max(lengths)]
    return text


def test_pieces_add_up_to_the_text_before_the_first_stop_word_however_tokens_are_grouped():
    async def compare(rng):
        text = "".join(rng.choices("ab é🙂", k=rng.randrange(60)))
        words = ["".join(rng.choices("ab é", k=rng.randint(1, 4))) for _ in range(rng.randrange(4))]
        written, pieces, rest = Detokenizer(BYTES, words), [], list(text.encode())
        while not written.finish_reason:
            size = rng.choice([1, 2, 3, 6, 70])
            some, rest = rest[:size], rest[size:]
            pieces.append((await written.take(Update(some, None if rest else "length"))).text)
        assert "".join(pieces) == written.text == cut_at_first_stop(text, words)

    async def compare_all():
        for seed in range(3000):
            await compare(random.Random(seed))

    asyncio.run(compare_all())


def test_only_what_may_begin_a_stop_word_is_held_back():
    written = Detokenizer(BYTES, ["\nUser:"])
    written.add(list(b"Yes.\nUs"))
    assert (written.find_stops(), written.release()) == ([], "Yes.")
    written.add(list(b"ually"))
    assert (written.find_stops(), written.release()) == ([], "\nUsually")


def test_bytes_that_are_no_character_are_replaced_and_half_a_last_one_is_dropped():
    written = Detokenizer(BYTES)
    written.add(list(b"a\xffb\xe5\xa4"))
    written.finish_reason = "length"
    assert written.release() == "a\ufffdb"


def test_streamed_pieces_lose_no_space_and_split_no_character(scripted, any_tokenizer):
    text = " The  café 🙂 is\n fine "
    reply = scripted(text, tokenizer=any_tokenizer, pause_s=0.011).ask(stream=True)
    assert reply.text == text
    assert len(reply.responses) > 5


def test_tokens_that_are_ready_leave_in_one_response(scripted):
    reply = scripted("one two three four", tokens_per_update=100).ask(stream=True)
    assert [piece.text_output for piece in reply.pieces if piece.text_output] == [reply.text]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"text_input": "It is"}, "  hot"),
        ({"messages": user("How is it?")}, " hot"),
        ({"messages": user("How is it?"), "reply_prefix": "It is"}, "  hot"),
        ({"messages": user("How is it?"), **guided("regex", " +hot")}, "  hot"),
    ],
)
def test_sentencepiece_loses_its_space_only_at_the_start_of_a_free_turn(
    scripted, llama_tokenizer, stream, inputs, expected
):
    assert (
        scripted("  hot", tokenizer=llama_tokenizer).ask(stream=stream, **inputs).text == expected
    )


def test_a_byte_level_turn_keeps_its_space(scripted):
    assert scripted(" hot").ask(messages=user("How is it?")).text == " hot"


@pytest.mark.parametrize("tokens_per_update", [1, 100])
def test_a_stop_word_matches_across_and_inside_tokens(
    scripted, qwen_tokenizer, stream, tokens_per_update
):
    text = "The quick brown fox jumps"
    server = scripted(text, tokens_per_update=tokens_per_update)
    reply = server.ask(stream=stream, stop_words=["", "ck bro"])
    assert (reply.text, reply.last.finish_reason) == ("The qui", "stop")
    counted = qwen_tokenizer.encode(text)[: reply.last.num_output_tokens]
    assert "bro" in spell(qwen_tokenizer, counted)
    assert "bro" not in spell(qwen_tokenizer, counted[:-1])
    assert server.runtime.num_running == 0


def test_the_beginning_of_a_stop_word_is_released_when_the_reply_ends(scripted, stream):
    assert scripted("the fox").ask(stream=stream, stop_words=["fox jumps"]).text == "the fox"


def test_a_special_token_can_be_a_stop_word(scripted):
    server = scripted("one<|im_start|>two")
    assert server.ask().text == "onetwo"
    assert server.ask(stop_words=["<|im_start|>"]).text == "one"


def test_a_stop_word_does_not_count_before_min_tokens(scripted):
    assert scripted("1,2,3,4").ask(stop_words=[","], min_tokens=3).text == "1,2"


def test_the_prompt_is_echoed_only_when_asked_for(scripted, stream):
    server = scripted(" there")
    assert server.ask(stream=stream).text == " there"
    assert server.ask(stream=stream, exclude_input_in_output=True).text == " there"
    assert server.ask(stream=stream, exclude_input_in_output=False).text == "Hello there"


def test_a_stop_word_can_be_kept_and_a_token_can_stop(scripted, qwen_tokenizer, stream):
    model = scripted("one, two, three")
    kept = model.ask(stop_words=["o, t"], include_stop_str_in_output=True, stream=stream)
    assert kept.text == "one, two, t"
    comma = qwen_tokenizer.encode_continuation(",")
    assert model.ask(stop_token_ids=comma, stream=stream).text == "one"


def test_special_tokens_can_be_shown(scripted):
    model = scripted("a<|im_start|>b")
    assert model.ask().text == "ab"
    assert model.ask(skip_special_tokens=False).text == "a<|im_start|>b"


def test_a_prompt_can_be_cut_to_its_last_tokens(scripted, qwen_tokenizer):
    model, text = scripted(""), "one, two, three " * 2000
    model.ask(text_input=text, truncate_prompt_tokens=5)
    model.ask(text_input=text, truncate_prompt_tokens=-1, max_tokens=200)
    tokens = qwen_tokenizer.encode(text)
    assert [job.prompt for job in model.jobs] == [tokens[-5:], tokens[-312:]]
