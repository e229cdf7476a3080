import codecs
import os

import pytest

from jackstay.errors import SetupError
from jackstay.models.sources import fetch_checkpoint, find_hub_id
from tests.models.conftest import edit_json


@pytest.mark.parametrize(
    ("model", "hub_id"),
    [
        ("tinyllama", "TinyLlama/TinyLlama-1.1B-Chat-v1.0"),
        ("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("acme/model-1.5b", "acme/model-1.5b"),
        ("hf:acme/model", "acme/model"),
        ("https://huggingface.co/acme/model/", "acme/model"),
    ],
)
def test_names_of_hub_models(model, hub_id):
    assert find_hub_id(model) == hub_id


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("tinylama", "Did you mean tinyllama?"),
        ("", "The aliases: tinyllama"),
        ("./absent", "There is no folder"),
        ("/absent/model", "There is no folder /absent/model"),
        ("a/b/c", "There is no folder"),
        ("~nobody-of-this-name/model", "There is no folder"),
        (__file__, "is a file"),
    ],
)
def test_a_wrong_name_is_refused_without_asking_the_hub(model, message):
    with pytest.raises(SetupError, match=message):
        find_hub_id(model)


def test_a_folder_wins_over_an_alias_only_if_it_holds_a_model(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smollm2-135m").mkdir()
    llama.rename(tmp_path / "tinyllama")
    assert fetch_checkpoint("tinyllama").folder == tmp_path / "tinyllama"
    assert find_hub_id("smollm2-135m") == "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(jackstay, llama, name):
    (llama / name).unlink()
    assert name in jackstay("build", llama).error


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "lfs pull"),
        ("model.safetensors", lambda content: content[:-1], "cut short"),
        ("model.safetensors", lambda _: b"<html>", "damaged"),
        ("config.json", lambda content: content[:-9], "not valid JSON"),
        ("config.json", lambda _: b"[]", "JSON object"),
        ("generation_config.json", lambda _: b"", "not valid JSON"),
        ("tokenizer_config.json", lambda content: codecs.BOM_UTF8 + content, "byte order mark"),
    ],
)
def test_a_damaged_file_is_named(jackstay, llama, name, damage, message):
    (llama / name).write_bytes(damage((llama / name).read_bytes()))
    error = jackstay("build", llama).error
    assert name in error
    assert message in error


@pytest.mark.parametrize(
    "change", [{"max_position_embeddings": "2048"}, {"hidden_size": None}, {"architectures": 7}]
)
def test_a_config_with_a_wrong_value_is_refused_by_key(jackstay, llama, change):
    edit_json(llama / "config.json", **change)
    assert next(iter(change)) in jackstay("build", llama).error


def test_an_index_cannot_point_out_of_its_folder(jackstay, llama):
    (llama / "model.safetensors").unlink()
    (llama / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../secret"}}')
    assert "beside it" in jackstay("build", llama).error


def test_pickled_weights_are_not_loaded_on_cpu(jackstay, llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    assert "save_pretrained" in jackstay("build", llama).error


def test_a_tokenizer_that_is_code_needs_the_flag(jackstay, llama):
    (llama / "tokenizer.json").rename(llama / "vocab.tiktoken")
    edit_json(llama / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert "--trust-remote-code" in jackstay("build", llama).error


def test_a_folders_revision_follows_its_content_alone(llama):
    weights = llama / "model.safetensors"
    first, status = fetch_checkpoint(llama).revision, weights.stat()
    (llama / "README.md").write_text("Notes")
    weights.touch()
    assert fetch_checkpoint(llama).revision == first

    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = fetch_checkpoint(llama).revision
    edit_json(llama / "config.json", rms_norm_eps=0.1)
    assert len({first, second, fetch_checkpoint(llama).revision}) == 3


def test_a_gguf_file_gets_advice(jackstay, tmp_path):
    (file := tmp_path / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (file, tmp_path, "acme/model-GGUF/model.gguf"):
        assert "--quantization int4" in jackstay("build", model).error
