"""At full precision, log-probabilities are those of transformers."""

import copy
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from jackstay.backends.openvino.stored_engine import export_engine
from jackstay.core.runtime import Job
from jackstay.guides import Compiler, Guide
from jackstay.models.tokenizer import Tokenizer
from tests.cpu.harness import (
    make_runner,
    make_transformers_runner,
    open_runtime,
    run_alone,
    run_together,
)
from tests.tiny_models import make_tiny_llama

COUNTING = "Monday: 14 boats. Tuesday: 9 boats. Wednesday: 14 boats. Thursday: 9 boats. " * 2
RECORD = Guide.regex(
    r'\{"weekday": "(Monday|Friday)", "boats": [0-9]{1,2}, "note": "[a-z ]{3,9}"\}'
)


class Model:
    def __init__(self, checkpoint_dir, runner):
        self.runner = runner
        self.tokenizer = Tokenizer(checkpoint_dir)
        self.reference = AutoModelForCausalLM.from_pretrained(checkpoint_dir, dtype=torch.float32)

    def job(self, text, max_tokens, **fields):
        prompt = self.tokenizer.encode(text)
        return Job(prompt, max_tokens, self.tokenizer.end_token_ids, **fields)

    @torch.no_grad()
    def compute_logits(self, tokens):
        """Row `i` is for the token at position `i + 1`."""
        return self.reference(torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module", params=["openvino", "transformers", "transformers on the device"])
def model(request, checkpoint_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "openvino":
        export_engine(checkpoint_dir, folder, "float32")
        return Model(checkpoint_dir, make_runner(folder))
    runner = make_transformers_runner(make_tiny_llama(folder))
    runner.samples_on_device = request.param.endswith("device")
    return Model(folder, runner)


def assert_agrees(found, token, logits, num_top):
    expected = logits.log_softmax(-1)
    assert (found.token_id, found.logprob) == (
        token,
        pytest.approx(expected[token].item(), abs=1e-3),
    )
    values, token_ids = expected.topk(min(num_top, int(expected.isfinite().sum())))
    assert [each for each, _ in found.top] == token_ids.tolist()
    assert [each for _, each in found.top] == pytest.approx(values.tolist(), abs=1e-3)


@pytest.mark.parametrize("is_on", [True, False], ids=["drafts and cache", "neither"])
def test_replies_and_prompts_get_the_logprobs_of_transformers(model, is_on):
    sampling = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.3, "logit_bias": {30: 3}}
    jobs = [
        model.job(COUNTING, 8, num_top_logprobs=3, stream=True),
        model.job(COUNTING, 4, num_top_logprobs=0, sampling=sampling, score_from=40),
        model.job(COUNTING + "Friday", 0, num_top_logprobs=2, score_from=1),
        model.job("a", 0, score_from=1),
    ]
    runner = copy.copy(model.runner)
    runner.max_step_tokens = 32
    with open_runtime(runner, prefix_cache=is_on, drafts=is_on) as runtime:
        updates = run_alone(runtime, jobs)

    assert updates[1].num_cached_tokens == (39 if is_on else 0)
    for job, update in zip(jobs, updates, strict=True):
        assert len(update.token_ids) == job.max_tokens
        tokens = job.prompt + update.token_ids
        logits = model.compute_logits(tokens)
        positions = range(job.score_from or len(job.prompt), len(tokens))
        for at, found in zip(positions, update.prompt_logprobs + update.logprobs, strict=True):
            assert_agrees(found, tokens[at], logits[at - 1], job.num_top_logprobs or 0)


def test_the_end_token_has_a_logprob(model):
    job = model.job(COUNTING, 4, num_top_logprobs=0)
    expected, token = model.compute_logits(job.prompt)[-1].log_softmax(-1).max(-1)
    with open_runtime(model.runner) as runtime:
        [update] = run_alone(runtime, [replace(job, end_token_ids=(int(token),))])
    assert (update.logprobs, update.end_logprob) == ([], pytest.approx(expected.item(), abs=1e-3))


def test_under_a_guide_logprobs_are_taken_after_the_mask(model):
    with closing(Compiler(model.tokenizer)) as compiler:
        guide, forced = (compiler.compile(g, "auto") for g in (RECORD, Guide.choice(["Friday"])))
    job = model.job(COUNTING, 60, guide=guide, num_top_logprobs=4)
    scored = model.job("Today is", 9, guide=forced, num_top_logprobs=0, score_from=1)
    with open_runtime(model.runner) as runtime:
        update, all_forced = run_together(runtime, [job, scored])

    logits = model.compute_logits(job.prompt + update.token_ids)[len(job.prompt) - 1 :]
    matcher, bitmask = guide.new_matcher(), np.empty(logits.shape[1] // 32, np.int32)
    num_forced = 0
    for token, found, row in zip(update.token_ids, update.logprobs, logits[:-1], strict=True):
        if found == (token, 0, ((token, 0),)) and token in matcher.compute_forced_tokens():
            num_forced += 1
        else:
            matcher.fill_bitmask(bitmask)
            is_allowed = torch.tensor(np.unpackbits(bitmask.view(np.uint8), bitorder="little") == 1)
            assert_agrees(found, token, row.where(is_allowed, -torch.inf), 4)
        matcher.consume([token])
    assert 0 < num_forced == update.num_forced_tokens < len(update.token_ids) - 3
    assert len(all_forced.prompt_logprobs) == len(scored.prompt) - 1
    assert {each.logprob for each in all_forced.logprobs} == {0}
