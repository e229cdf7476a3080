"""Full precision agrees with transformers; 8 bits stay close to it; batching changes nothing."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from transformers import ROPE_INIT_FUNCTIONS, AutoModelForCausalLM, Qwen2Config

from benchmarks.quality import compare, make_reference, run_engine
from jackstay.backends.openvino.architecture import Architecture
from jackstay.backends.openvino.stored_engine import export_engine
from jackstay.backends.prepare import prepare
from jackstay.config import ModelSettings
from jackstay.core.runtime import Job
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import SamplingParams
from tests.conftest import MODEL
from tests.cpu.harness import make_runner, open_runtime, run_alone, run_together
from tests.tiny_models import make_tiny_llama, make_tiny_qwen

STORY = (
    "The harbour master kept a ledger of every boat that came in before dawn. On Monday there "
    "were 14, on Tuesday only 9, and on Wednesday the fog was so thick that"
)
PROMPTS = [STORY, f"{STORY} nobody could count", STORY[:70], "def add(a, b):", "A"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TINY_MODELS = {
    "llama": (make_tiny_llama, {}),
    "llama3": (
        make_tiny_llama,
        {"rope_scaling": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": (make_tiny_llama, {"model_type": "mistral", "sliding_window": 40}),
    "qwen2": (make_tiny_qwen, {"tie_word_embeddings": True}),
    "qwen2-sliding": (
        make_tiny_qwen,
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen2-yarn": (make_tiny_qwen, {"rope_scaling": YARN}),
    "qwen3": (make_tiny_qwen, {"model_type": "qwen3", "head_dim": 32}),
}


def make_jobs(tokenizer, sampling=SamplingParams()):  # noqa: B008
    return [
        Job(tokenizer.encode(text), 34, tokenizer.end_token_ids, sampling, request_id=index)
        for index, text in enumerate(PROMPTS)
    ]


def generate_with_transformers(model, job):
    prompt = torch.tensor([job.prompt])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=job.max_tokens,
        do_sample=False,
        eos_token_id=list(job.end_token_ids),
    )
    return [t for t in output[0, len(job.prompt) :].tolist() if t not in job.end_token_ids]


def replies_under_each_schedule(runner, jobs):
    def tokens(updates):
        return [update.token_ids for update in updates]

    with open_runtime(runner, prefix_cache=False, drafts=False) as runtime:
        yield tokens(run_alone(runtime, jobs))
        yield tokens(run_together(runtime, jobs))
    with open_runtime(runner) as runtime:
        yield tokens(run_together(runtime, jobs))
        updates = run_alone(runtime, jobs)
        assert updates[0].num_cached_tokens == len(jobs[0].prompt) - 1
        yield tokens(updates)

    cramped = copy.copy(runner)
    longest = max(len(job.prompt) + job.max_tokens for job in jobs)
    cramped.num_blocks = longest // runner.block_size + 2
    # How many drafts are tried depends on timings, and so would the preemptions.
    with open_runtime(cramped, drafts=False) as runtime:
        yield tokens(run_together(runtime, jobs[::-1]))[::-1]
        assert runtime.read_stats()["preemptions"] > 0


@pytest.mark.parametrize("name", [*TINY_MODELS, "smollm2"])
def test_full_precision_equals_transformers_token_for_token(name, checkpoint_dir, tmp_path):
    if name in TINY_MODELS:
        make, config = TINY_MODELS[name]
        checkpoint_dir = make(tmp_path / "checkpoint", **copy.deepcopy(config))
    export_engine(checkpoint_dir, tmp_path / "engine", "float32")
    jobs = make_jobs(Tokenizer(checkpoint_dir))
    model = AutoModelForCausalLM.from_pretrained(checkpoint_dir, dtype=torch.float32)
    expected = [generate_with_transformers(model, job) for job in jobs]
    assert sum(map(len, expected)) > 60

    for replies in replies_under_each_schedule(make_runner(tmp_path / "engine"), jobs):
        assert replies == expected


@pytest.mark.parametrize(
    "change",
    [
        {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        {"attention_factor": 1.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"original_max_position_embeddings": 4},
    ],
)
def test_yarns_options_mean_what_they_do_in_transformers(change):
    config = Qwen2Config(rope_scaling=YARN | change, max_position_embeddings=2048)
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](config, None)
    ours = Architecture.from_config(config.to_dict())
    np.testing.assert_allclose(ours.rope_frequencies, frequencies, rtol=1e-5)
    assert ours.attention_factor == pytest.approx(attention_factor)


@pytest.fixture(scope="module")
def int8_runner():
    """With the layout that a build chooses on this processor."""
    return make_runner(prepare(MODEL, ModelSettings(backend="cpu")).engine_dir)


def test_a_seeded_8_bit_reply_does_not_depend_on_the_schedule(int8_runner, checkpoint_dir):
    jobs = make_jobs(Tokenizer(checkpoint_dir), SamplingParams(temperature=1.0, seed=7))
    first, *others = replies_under_each_schedule(int8_runner, jobs)
    assert others == [first] * 4


@pytest.mark.parametrize("layout", ["int8", "w8a8"])
def test_8_bits_stay_close_to_full_precision(layout, checkpoint_dir, tmp_path):
    export_engine(checkpoint_dir, tmp_path, layout)
    run = partial(run_engine, make_runner(tmp_path))
    text = Tokenizer(checkpoint_dir).encode(STORY)
    agreement = compare(make_reference(checkpoint_dir, [text]), run)
    assert 0 < agreement.mean_kl < 0.01
    assert agreement.top_1 > 0.85


def test_a_narrow_mask_gets_the_same_logits_as_the_whole_output_layer(int8_runner):
    hidden = np.random.default_rng(0).standard_normal((1, 576), np.float32)
    mask = np.arange(int8_runner.num_logits) % 1000 == 0
    narrow, wide = int8_runner.compute_logits(hidden.repeat(2, axis=0), [mask, None])
    np.testing.assert_allclose(narrow[mask], wide[mask], atol=0.03 * wide.std())


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_8_bit_activations_take_biases_and_any_width(name, tmp_path):
    make, config = TINY_MODELS[name]
    checkpoint_dir = make(tmp_path / "checkpoint", **copy.deepcopy(config))
    export_engine(checkpoint_dir, tmp_path / "engine", "w8a8")
    reference = make_reference(checkpoint_dir, [Tokenizer(checkpoint_dir).encode(STORY)])
    assert (
        0 < compare(reference, partial(run_engine, make_runner(tmp_path / "engine"))).mean_kl < 0.02
    )
