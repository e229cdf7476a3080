"""Log-probabilities and beams on each GPU backend, against transformers on the same weights."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from jackstay import Client, Guide
from jackstay.client.transports import open_transport
from jackstay.core.runtime import Job
from jackstay.errors import RequestError
from jackstay.types import Request, join_outputs
from tests.gpu.pupil import QUESTION, compute_logprobs


def send(server, **inputs):
    """The whole output of each sequence."""

    async def exchange():
        async with (
            open_transport(server.grpc_url) as transport,
            aclosing(transport.send(Request(**inputs))) as responses,
        ):
            return [output async for outputs in responses for output in outputs]

    outputs = asyncio.run(exchange())
    indices = sorted({output.sequence_index for output in outputs})
    return [join_outputs([each for each in outputs if each.sequence_index == i]) for i in indices]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_the_model_s_and_count_the_end_token(gpu_server, pupil, tokenizer, stream):
    (output,) = send(
        gpu_server, text_input=QUESTION, return_log_probs=True, top_logprobs=1, stream=stream
    )
    prompt = tokenizer.encode(QUESTION)
    reply = [*tokenizer.encode(" 2025, of course"), tokenizer.end_token_ids[0]]
    rows = compute_logprobs(pupil, prompt + reply)[len(prompt) - 1 : -1]
    expected = rows[range(len(reply)), reply]
    assert [token["logprob"] for token in output.logprobs] == pytest.approx(expected[:-1], abs=2e-3)
    assert [token["top"][0]["id"] for token in output.logprobs] == reply[:-1]
    ending = output.cum_log_probs - sum(token["logprob"] for token in output.logprobs)
    assert ending == pytest.approx(expected[-1], rel=0.1)


def test_confidence_under_a_guide_is_taken_after_the_mask(gpu_server, pupil, tokenizer):
    prompt = QUESTION + "\n"  # After a word, the masks would also allow a space.
    with Client(gpu_server.grpc_url) as client:
        reply = client.reply(prompt, Guide.regex("[xy]"), raw=True, logprobs=True)
    row = compute_logprobs(pupil, tokenizer.encode(prompt))[-1]
    weights = np.exp(row[[tokenizer.encode(letter)[0] for letter in "xy"]])
    assert np.exp(reply.logprobs[0]["logprob"]) == pytest.approx(max(weights) / sum(weights), 1e-2)
    assert 0 < reply.confidence < 1


@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        ({"return_log_probs": True, "top_logprobs": 2}, "top_logprobs"),
        ({"return_prompt_log_probs": True}, "prompt_logprobs"),
        ({"beam_width": 4}, "--max-beam-width 4"),
    ],
)
@pytest.mark.parametrize("name_of_server", ["cpp-1", "python-2"])
def test_what_an_engine_cannot_give_is_refused_by_name(launch, name_of_server, inputs, name):
    with pytest.raises(RequestError, match=name):
        send(launch(name_of_server), text_input=QUESTION, max_tokens=4, **inputs)


@pytest.mark.parametrize("version", ["1.2.1", "1.4.0rc1"])
def test_pytorch_ranks_tokens_and_scores_a_prompt_that_is_in_the_cache(
    install_standins, load, pupil, version
):
    install_standins(version=version)
    prompt = list(range(30, 80))

    async def ask(runtime):
        for score_from in (None, 2):
            job = Job(prompt, 2, (), num_top_logprobs=3, score_from=score_from)
            (update,) = [update async for update in runtime.generate(job)]
        return update

    with load("pytorch") as runtime:
        update = asyncio.run(ask(runtime))
    token_ids = prompt + update.token_ids
    rows = compute_logprobs(pupil, token_ids)[1:-1]
    tokens = update.prompt_logprobs + update.logprobs
    for token, token_id, row in zip(tokens, token_ids[2:], rows, strict=True):
        assert token[:2] == (token_id, pytest.approx(row[token_id], abs=1e-3))
        assert [id_ for id_, _ in token.top] == np.argsort(-row)[:3].tolist()


def test_pytorch_refuses_more_logits_than_fit_beside_the_cache(install_standins, load, monkeypatch):
    install_standins()
    with load("pytorch") as runtime:
        monkeypatch.setattr("jackstay.backends.trtllm.llm_api.MAX_LOGITS", 10 * runtime.num_logits)
        for job in Job([1] * 11, 0, (), score_from=1), Job([1], 11, (), num_top_logprobs=2):
            with pytest.raises(RequestError, match="at most 10 tokens"):
                asyncio.run(anext(runtime.generate(job)))


@pytest.fixture(scope="module")
def expected_beams(pupil, tokenizer):
    """The texts and log-probabilities of transformers' three beams."""
    prompt, ends = tokenizer.encode(QUESTION), tokenizer.end_token_ids
    found = AutoModelForCausalLM.from_pretrained(pupil).generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=20
    )
    beams = []
    for beam in found.tolist():
        reply = beam[len(prompt) :]
        reply = reply[: next(at for at, id_ in enumerate(reply, 1) if id_ in ends)]
        rows = compute_logprobs(pupil, prompt + reply)[len(prompt) - 1 : -1]
        logprob = pytest.approx(rows[range(len(reply)), reply].sum(), abs=0.01)
        beams.append((tokenizer.hf.decode(reply[:-1]), logprob, "stop"))
    return beams


@pytest.mark.parametrize("name", ["cpp-1", "pytorch-2"])
def test_beams_are_those_of_transformers(launch, expected_beams, name):
    """cpp searches natively, and pytorch through the core."""
    inputs = {"beam_width": 3, "max_tokens": 20, "return_log_probs": True}
    outputs = send(launch(name), text_input=QUESTION, **inputs)
    assert [(o.text_output, o.cum_log_probs, o.finish_reason) for o in outputs] == expected_beams


def test_the_python_backend_searches_natively(
    install_standins, load, alter_engine, tokenizer, expected_beams
):
    install_standins()
    job = Job(tokenizer.encode(QUESTION), 20, tokenizer.end_token_ids, num_top_logprobs=0)
    with load("python", engine_dir=alter_engine(max_beam_width=3), max_beam_width=3) as runtime:
        beams = asyncio.run(runtime.search_beams(job, 3, 1.0))
    assert expected_beams == [
        (
            tokenizer.hf.decode(beam.token_ids),
            sum(token.logprob for token in beam.logprobs) + beam.end_logprob,
            beam.finish_reason,
        )
        for beam in beams
    ]
