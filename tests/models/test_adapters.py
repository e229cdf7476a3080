"""LoRA adapters, merged at build time."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from jackstay import LLM
from tests.models.conftest import edit_json
from tests.tiny_models import make_adapter, make_tiny_llama

PROMPT = "The quick brown fox"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def continue_with(model, tokenizer_dir):
    prompt = AutoTokenizer.from_pretrained(tokenizer_dir)(PROMPT, return_tensors="pt").input_ids
    output = model.generate(input_ids=prompt, max_new_tokens=20, do_sample=False)
    return output[0, prompt.shape[1] :].tolist()


def continue_with_jackstay(model, backend):
    with LLM(model, backend, dtype="float32", kv_cache_mib=4, threads=1) as llm:
        reply = llm.reply(PROMPT, raw=True, max_tokens=20, temperature=0, logprobs=True)
    return [entry["id"] for entry in reply.logprobs]


@pytest.fixture
def adapter(llama, tmp_path):
    return make_adapter(llama, tmp_path / "adapter")


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "new_tokens": ["brown fox"]},
    ],
    ids=["plain", "dora", "on a tied head", "new tokens"],
)
def test_greedy_output_equals_pefts(tmp_path, backend, config):
    base = make_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    adapter = make_adapter(base, tmp_path / "adapter", **config)
    peft = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    expected = continue_with(peft, adapter if "new_tokens" in config else base)
    unadapted = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    assert expected != continue_with(unadapted, base)
    assert continue_with_jackstay(adapter, backend) == expected


def test_an_adapter_beside_base_weights_is_applied(llama, adapter):
    before = continue_with_jackstay(llama, "cpu")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/nowhere")
    shutil.copytree(adapter, llama, dirs_exist_ok=True)
    expected = continue_with(AutoModelForCausalLM.from_pretrained(llama), llama)
    assert continue_with_jackstay(llama, "cpu") == expected != before


def test_tensorrt_llm_gets_the_merged_checkpoint_in_the_bases_precision(
    jackstay, llama, adapter, gpu_machine
):
    standins = gpu_machine()
    edit_json(llama / "config.json", dtype="bfloat16")
    merged = Path(jackstay("build", adapter, "--backend", "pytorch").out.strip())
    assert "-merged-" in merged.name
    assert json.loads((merged / "config.json").read_text())["dtype"] == "bfloat16"
    assert jackstay("build", adapter, "--backend", "cpp").error is None
    assert standins.events("convert")[0]["model"] == str(merged)


def test_new_weights_are_merged_again(jackstay, llama, adapter):
    first = jackstay("build", adapter)
    assert "Merging" not in jackstay("build", adapter).err
    make_adapter(llama, adapter, r=2)
    assert jackstay("build", adapter).out not in ("", first.out)
    assert "--engine-dir" in jackstay("repo", adapter, "--engine-dir", first.out.strip()).error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "of type PROMPT_TUNING"),
        ({"task_type": "SEQ_CLS"}, "is for SEQ_CLS"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/where"}, "It is the adapter's base model"),
        ({"r": 5}, "size mismatch"),
        ({"target_modules": ["q_proj"]}, "in only one of them"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(jackstay, adapter, change, message):
    edit_json(adapter / "adapter_config.json", **change)
    assert message in jackstay("build", adapter).error


def test_weights_under_other_names_are_not_passed_over(jackstay, adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({f"other.{name}": value for name, value in load_file(path).items()}, path)
    assert "in only one of them" in jackstay("build", adapter).error


def test_without_peft_the_extra_is_named(jackstay, adapter, monkeypatch):
    monkeypatch.setattr("jackstay.extras.find_spec", lambda name: name != "peft")
    assert (
        "needs peft. Install jackstay with its `transformers`" in jackstay("build", adapter).error
    )
