"""The space between prompt and reply."""

import pytest

from jackstay import Client, Guide
from jackstay.errors import TruncatedError
from tests.server.front_door import HTTP
from tests.server.scripted import LOGPROB, guided, spell, user

NUMBER = guided("regex", "-?[0-9]+")
CITIES = "Paris Madrid Tokyo Berlin Oslo Cairo Moscow Athens Vienna Dublin Lisbon Warsaw".split()  # noqa: SIM905
CAPITALS = "The capital of Italy is Rome\nThe capital of Japan is"


@pytest.mark.parametrize(
    ("inputs", "sent_end", "seam"),
    [
        ({"text_input": "A:"}, "A:", "optional"),
        ({"text_input": "A: "}, "A:", "required"),
        ({"text_input": "A:\n"}, "A:\n", "none"),
        ({"text_input": "A:\n "}, "A:\n ", "none"),
        ({"messages": user("Q"), "reply_prefix": "A: "}, "A:", "required"),
        ({"messages": user("Q"), "reply_prefix": "A:"}, "A:", "optional"),
    ],
)
def test_the_prompts_end_decides(scripted, any_tokenizer, stream, inputs, sent_end, seam):
    server = scripted("-42" if seam == "none" else " -42", tokenizer=any_tokenizer)
    assert server.ask(**NUMBER, **inputs, stream=stream).text == "-42"
    (job,) = server.jobs
    assert spell(any_tokenizer, job.prompt).endswith(sent_end)
    assert job.guide.seam == seam


def test_the_seam_follows_the_thought(scripted):
    server = scripted("Hm. Answer: ", " 7")
    reply = server.ask(**NUMBER, text_input="Q\n", thinking_end="Answer: ", thinking_budget=20)
    assert (reply.text, server.jobs[-1].guide.seam) == ("7", "required")


def test_an_echo_and_a_second_space_stay(scripted):
    inputs = {"text_input": "A: ", "exclude_input_in_output": False}
    assert scripted("  a").ask(**guided("regex", " a"), **inputs).text == "A:  a"


def test_a_lone_space_costs_no_token_and_its_probability_is_kept(scripted, qwen_tokenizer, stream):
    script = [qwen_tokenizer.token_bytes.index(piece) for piece in (b" ", b"4", b"2")]
    server = scripted(script, script[1:] * 2)
    server.runtime.takes_grammar_text = True  # Such a runtime cannot tell that the guide is done.
    inputs = {"max_tokens": 2, "return_log_probs": True, "stream": stream}
    reply = server.ask(**guided("regex", r"\d\d"), **inputs)
    entries = [(each["token"], each["logprob"]) for out in reply.pieces for each in out.logprobs]
    assert entries == [("4", 2 * LOGPROB), ("2", LOGPROB)]
    assert (reply.text, reply.last.num_output_tokens) == ("42", 2)
    with pytest.raises(TruncatedError) as cut:
        server.ask(**guided("regex", r"\d{3}"), **inputs)
    assert cut.value.partial_text == "42"


@pytest.mark.parametrize("space", ["", " "])
@pytest.mark.parametrize("interface", ["grpc_url", "http_url", "openai_url"])
def test_a_real_model_gives_the_answer_that_it_knows(server, interface, space):
    with Client(getattr(server, interface)) as client:
        assert client.generate(CAPITALS + space, Guide.choice(CITIES), raw=True) == "Tokyo"


def test_a_plain_openai_request(server):
    body = {"prompt": CAPITALS, "guided_choice": CITIES}
    (choice,) = HTTP.post(f"{server.openai_url}/completions", json=body).json()["choices"]
    assert choice["text"] == "Tokyo"


@pytest.mark.parametrize("space", ["", " "])
def test_probabilities_are_those_of_the_word_with_its_space(server, space):
    with Client(server.grpc_url) as client:
        prompt, options = CAPITALS + space, {"raw": True}
        reply = client.reply(prompt, Guide.choice(CITIES), top_logprobs=2, **options)
        assert [each["token"] for each in reply.logprobs] == ["Tokyo"]
        assert reply.logprobs[0]["top"][0]["token"] == "Tokyo"
        assert reply.confidence > 0.9
        assert client.score(prompt, CITIES, **options)["Tokyo"] == pytest.approx(
            client.score(CAPITALS, [f" {city}" for city in CITIES], **options)[" Tokyo"], abs=0.02
        )
