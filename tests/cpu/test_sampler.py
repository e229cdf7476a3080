import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from jackstay.backends.transformers.sampling import sample_on_device
from jackstay.core.runtime import Job
from jackstay.engine.runner import sample_on_host
from jackstay.engine.sampler import SamplePoint, Sampler
from jackstay.errors import RequestError
from jackstay.types import SamplingParams

END = 3


def pick(logits, reply=(), prompt=(0,), mask=None, bad_words=(), **settings):
    sampler = Sampler(Job(list(prompt), 10, (END,), settings, bad_words=bad_words))
    mask = None if mask is None else np.array(mask, bool)
    point = SamplePoint(sampler, [*prompt, *reply], len(prompt) + len(reply), mask)
    return sampler.sample(np.array(logits, np.float32), point).token_id


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 2.0, "top_k": 8, "top_p": 0.8, "min_p": 0.4},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(settings):
    logits = np.random.default_rng(1).standard_normal(12).astype(np.float32)
    warp = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(settings["temperature"]),
            transformers.TopKLogitsWarper(settings.get("top_k", 12)),
            transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
        ]
    )
    expected = warp(None, torch.tensor(logits[None]))[0].softmax(-1).numpy()
    sampler = Sampler(Job([0], 1, (), SamplingParams(**settings)))
    points = (SamplePoint(sampler, [0], position) for position in range(1, 4001))
    counts = Counter(sampler.sample(logits.copy(), point).token_id for point in points)
    assert all(expected[token] > 0 for token in counts)
    np.testing.assert_allclose([counts[token] / 4000 for token in range(12)], expected, atol=0.025)


@pytest.mark.parametrize("temperature", [0, 1e-40, 1, 3e38])
def test_no_temperature_lets_a_masked_token_through(temperature):
    picks = {
        pick([9, 1, 2, 9], mask=[0, 1, 1, 0], temperature=temperature, seed=seed)
        for seed in range(40)
    }
    assert picks == ({2} if temperature < 1 else {1, 2})


def test_the_repetition_penalty_covers_prompt_and_reply_on_both_sides_of_zero():
    assert pick([3, 2, 0, 0], repetition_penalty=2) == 1
    assert pick([-3, -1, -1.5, -9], reply=[1], repetition_penalty=2) == 2


def test_presence_and_frequency_penalties_cover_the_reply_alone():
    assert pick([1, 0.5, 0, 0], presence_penalty=2) == 0
    assert pick([0, 2.5, 1, 0], reply=[1, 1], presence_penalty=1) == 1
    assert pick([0, 2.5, 1, 0], reply=[1, 1], frequency_penalty=1) == 2


def test_logit_bias_moves_a_token_but_not_past_the_mask():
    assert pick([0, 1, 5, 0], logit_bias={0: 6}) == 0
    assert pick([0, 1, 5, 0], logit_bias={2: -100}) == 1
    assert pick([0, 1, 5, 0], logit_bias={0: 100}, mask=[0, 1, 1, 0]) == 2


def test_a_bad_word_loses_only_its_last_token():
    assert pick([0, 1, 5, 0], reply=[1], bad_words=((1, 2),)) == 1
    assert pick([0, 1, 5, 0], reply=[0], bad_words=((1, 2),)) == 2
    assert pick([0, 1, 5, 0], bad_words=((2,),)) == 1


def test_min_tokens_holds_back_the_end():
    assert pick([0, 1, 0, 5], reply=[1], min_tokens=2) == 1
    assert pick([0, 1, 0, 5], reply=[1, 1], min_tokens=2) == END


def test_forbidding_every_token_is_an_error():
    with pytest.raises(RequestError, match="bad_words"):
        pick([0, 1, 0, 0], mask=[0, 1, 0, 0], bad_words=((1,),))


def make_random_point(rng, size):
    choices = {
        "temperature": [1e-40, 0.3, 1, 100],
        "top_k": [1, 5, 10**9],
        "top_p": [1e-9, 0.6, 0.9],
        "min_p": [0.05, 0.5],
        "repetition_penalty": [0.5, 1.7],
        "presence_penalty": [-1, 2],
        "frequency_penalty": [0.7],
        "min_tokens": [9],
        "logit_bias": [{1: 3.0, 7: -100.0}],
    }
    assert choices.keys() | {"seed"} == SamplingParams.__annotations__.keys()
    settings = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
    tokens = rng.choices(range(size), k=12)
    job = Job(
        tokens[:4],
        20,
        (END,),
        settings | {"seed": rng.randrange(99)},
        bad_words=rng.choice([(), ((2,), (tokens[9], 5))]),
        num_top_logprobs=rng.choice([None, 0, 3, 99]),
    )
    if rng.random() < 0.1:
        return SamplePoint(Sampler(job), tokens, 2, target=tokens[2])
    allowed = rng.choice([None, [2], rng.sample(range(size), 6)])
    return SamplePoint(Sampler(job), tokens, 10, allowed and np.isin(range(size), allowed))


def test_a_batch_on_the_device_samples_as_the_host_does():
    def outcome(sample):
        try:
            return sample()
        except RequestError:
            return None

    rng = random.Random(0)
    points = [make_random_point(rng, 24) for _ in range(1000)]
    logits = 2 * np.random.default_rng(0).standard_normal((1000, 24), np.float32)
    on_device = list(map(outcome, sample_on_device(torch.tensor(logits), points)))
    on_host = list(map(outcome, sample_on_host(logits, points)))
    assert 0 < on_host.count(None) < 500
    for point, found, expected in zip(points, on_device, on_host, strict=True):
        assert (found and found.token_id) == (expected and expected.token_id)
        if expected and point.needs_logprob:
            assert found.logprob == pytest.approx(expected.logprob, abs=1e-5)
            assert dict(found.top) == pytest.approx(dict(expected.top), abs=1e-5)
