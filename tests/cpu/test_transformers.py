"""The transformers backend: a model gives transformers' own output, or is refused."""

import json
import re

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from jackstay import LLM, Guide
from jackstay.backends.prepare import prepare
from jackstay.config import ModelSettings
from jackstay.core.runtime import Job
from jackstay.errors import SetupError
from jackstay.models.sources import fetch_checkpoint
from jackstay.models.tokenizer import Tokenizer
from tests.cpu.harness import make_transformers_runner, open_runtime, run_together
from tests.cpu.test_exactness import (
    STORY,
    generate_with_transformers,
    make_jobs,
    replies_under_each_schedule,
)
from tests.tiny_models import make_tiny_llama

WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "gemma2": WINDOWED | {"head_dim": 16, "attn_logit_softcapping": 0.5, "initializer_range": 0.5},
    "gemma3_text": WINDOWED | {"head_dim": 32},
    "phi3": {"sliding_window": 24},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "use_sliding_window": True, "sliding_window": 24},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 4, "residual_multiplier": 0.5},
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "head_dim": 16},
}


def make_tiny(folder, model_type, **config):
    untied = {"pad_token_id": 0, "tie_word_embeddings": False}
    return make_tiny_llama(folder, model_type, **untied | config)


def generate_expected(checkpoint_dir, jobs):
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint_dir, dtype=torch.float32, attn_implementation="eager"
    )
    return [generate_with_transformers(model, job) for job in jobs]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_tiny_models_equal_transformers_token_for_token(model_type, tmp_path):
    jobs = make_jobs(Tokenizer(make_tiny(tmp_path, model_type, **FAMILIES[model_type])))
    expected = generate_expected(tmp_path, jobs)
    assert len(jobs[0].prompt) > 3 * WINDOWED["sliding_window"]
    assert len({token for reply in expected for token in reply}) > 20
    for replies in replies_under_each_schedule(make_transformers_runner(tmp_path), jobs):
        assert replies == expected


@pytest.mark.parametrize("model", ["openai-community/gpt2", "smollm2-135m"])
def test_real_models_equal_transformers_token_for_token(model):
    folder = fetch_checkpoint(model).folder
    story = Tokenizer(folder).encode(STORY)
    prompts = story[:31], story[:29], story[5:35]
    jobs = [Job(prompt, 8, (0,), request_id=index) for index, prompt in enumerate(prompts)]
    expected = generate_expected(folder, jobs)
    for replies in replies_under_each_schedule(make_transformers_runner(folder), jobs):
        assert replies == expected


def test_long_and_short_contexts_share_a_batch(tmp_path):
    story = Tokenizer(make_tiny(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])).encode(STORY)
    prompts = (story * 20)[:1100], story[:9], (story[3:] * 9)[:510]
    jobs = [Job(prompt, 12, (2,), request_id=index) for index, prompt in enumerate(prompts)]
    with open_runtime(make_transformers_runner(tmp_path)) as runtime:
        replies = [update.token_ids for update in run_together(runtime, jobs)]
    assert replies == generate_expected(tmp_path, jobs)


def test_it_is_chosen_for_a_family_that_cpu_lacks(tmp_path, capsys):
    guide = Guide.regex("[a-z]{3} is (hot|cold)")
    with LLM(make_tiny(tmp_path, "olmo2"), kv_cache_mib=8, dtype="bfloat16") as llm:
        for engine in ("llguidance", "xgrammar"):
            assert guide.matches(llm.generate("Hello", guide, grammar_engine=engine))
    assert "Backend: transformers, because no NVIDIA GPU is visible" in capsys.readouterr().err


def test_distilgpt2_is_served_with_guides(start_server):
    body = {"prompt": "The year is", "guided_regex": " [12][0-9]{3}", "temperature": 0}
    with start_server("distilbert/distilgpt2", "--kv-cache-mib=64") as server:
        response = httpx.post(f"{server.openai_url}/completions", json=body, timeout=60)
    assert re.fullmatch(body["guided_regex"], response.json()["choices"][0]["text"])


def test_it_is_chosen_where_torch_has_a_gpu(tmp_path, monkeypatch):
    make_tiny(tmp_path, "llama")
    assert prepare(tmp_path, ModelSettings()).backend == "cpu"
    monkeypatch.setattr("jackstay.backends.transformers.backend.visible_gpus", lambda: ["a GPU"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert prepare(tmp_path, ModelSettings()).backend == "transformers"


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("mamba", {}, "state-space"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("bloom", {}, "attention interface"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused_by_name(model_type, config, cause, tmp_path):
    make_tiny(tmp_path, model_type, **config)
    with pytest.raises(SetupError, match=f"'{model_type}'.*{cause}"):
        LLM(tmp_path, "transformers", kv_cache_mib=8)


def test_layers_that_a_config_does_not_list_are_found_too(tmp_path, monkeypatch):
    path = make_tiny(tmp_path, "lfm2", full_attn_idxs=[1]) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"layer_types": None}))
    with pytest.raises(SetupError, match="layers of type conv"):
        make_transformers_runner(tmp_path)
    monkeypatch.setattr("jackstay.backends.transformers.runner.check_config", lambda config: None)
    with pytest.raises(SetupError, match="would change each other"):
        make_transformers_runner(tmp_path)


def test_a_missing_weight_is_refused(tmp_path):
    path = make_tiny(tmp_path, "olmo2") / "model.safetensors"
    weights = {name: w.clone() for name, w in load_file(path).items() if "1.mlp.up" not in name}
    save_file(weights, path)
    with pytest.raises(SetupError, match=r"1\.mlp\.up_proj"):
        make_transformers_runner(tmp_path)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "cuda:99"}, "--device cuda:99"),
        ({"device": "gpu"}, "device"),
        ({"device": "cpu", "kv_cache_fraction": 0.5}, "--kv-cache-fraction"),
        ({"quantization": "int8"}, "does not quantize"),
        ({"tensor_parallel": 2}, "TensorRT-LLM"),
    ],
)
def test_an_option_that_it_lacks_is_refused_by_name(options, named, checkpoint_dir):
    with pytest.raises(SetupError, match=named):
        LLM(checkpoint_dir, "transformers", **options)


def test_long_rope_is_served_up_to_where_it_changes(tmp_path):
    path = make_tiny(tmp_path, "phi3") / "config.json"
    rope = {"rope_parameters": {"rope_type": "longrope"}, "original_max_position_embeddings": 512}
    path.write_text(json.dumps(json.loads(path.read_text()) | rope))
    assert prepare(tmp_path, ModelSettings()).max_seq_len == 512
    with pytest.raises(SetupError, match="--max-seq-len 512"):
        prepare(tmp_path, ModelSettings(max_seq_len=513))
