"""Beams and option scores of a real model, against transformers'."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jackstay
from jackstay.types import Request
from tests.conftest import MODEL


@pytest.fixture(scope="module")
def llm():
    with jackstay.LLM(MODEL, "cpu", dtype="float32", kv_cache_mib=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(checkpoint_dir):
    return AutoModelForCausalLM.from_pretrained(checkpoint_dir, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer(checkpoint_dir):
    return AutoTokenizer.from_pretrained(checkpoint_dir)


def as_chat(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("question", "width", "length_penalty"),
    [("What is the capital of France?", 3, 1.0), ("Say hello.", 2, 0.0), ("Name a fruit.", 2, 2.0)],
)
def test_beams_equal_transformers(llm, reference, tokenizer, question, width, length_penalty):
    prompt = as_chat(tokenizer, question)
    inputs = tokenizer(prompt, return_tensors="pt")
    settings = {"length_penalty": length_penalty, "num_return_sequences": width}
    beams = reference.generate(**inputs, num_beams=width, max_new_tokens=12, **settings)
    expected = tokenizer.batch_decode(
        beams[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    request = Request(text_input=prompt, beam_width=width, max_tokens=12, **settings)
    sequences = asyncio.run(llm.aio._fetch(request))
    assert [output.text_output for (output,) in sequences] == expected


def test_an_option_scores_as_a_whole_turn(llm, reference, tokenizer):
    question, options = "Name a colour.", ["Blue", "Blue.", "Blue sky", "Red"]
    prompt = tokenizer.encode(as_chat(tokenizer, question))
    totals = []
    for option in options:
        tokens = [*tokenizer.encode(option), tokenizer.eos_token_id]
        logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        totals.append(logits.log_softmax(-1)[range(len(tokens)), tokens].sum())
    expected = dict(zip(options, torch.stack(totals).softmax(0).tolist(), strict=True))
    assert llm.score(question, options) == pytest.approx(expected, rel=2e-3)
