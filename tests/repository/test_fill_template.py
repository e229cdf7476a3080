import codecs
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jackstay.errors import SetupError
from jackstay.repository.placeholders import fill_file, fill_placeholders, parse_substitutions
from jackstay.repository.templates import parse_config
from tests.models.conftest import ROOT, run_script

# The command lines of NVIDIA's guided decoding walkthrough.
SHARED_LINES = """
python3 tools/fill_template.py -i llama_ifb/preprocessing/config.pbtxt tokenizer_dir:${HF_MODEL_PATH},triton_max_batch_size:64,preprocessing_instance_count:1
python3 tools/fill_template.py -i llama_ifb/postprocessing/config.pbtxt tokenizer_dir:${HF_MODEL_PATH},triton_max_batch_size:64,postprocessing_instance_count:1
python3 tools/fill_template.py -i llama_ifb/tensorrt_llm_bls/config.pbtxt triton_max_batch_size:64,decoupled_mode:False,bls_instance_count:1,accumulate_tokens:False,logits_datatype:TYPE_FP32
python3 tools/fill_template.py -i llama_ifb/ensemble/config.pbtxt triton_max_batch_size:64,logits_datatype:TYPE_FP32
"""  # noqa: E501
ENGINE_LINE = "python3 tools/fill_template.py -i llama_ifb/tensorrt_llm/config.pbtxt triton_backend:${TRITON_BACKEND},triton_max_batch_size:64,decoupled_mode:True,max_beam_width:1,engine_dir:${ENGINE_PATH},kv_cache_free_gpu_mem_fraction:0.5,exclude_input_in_output:True,enable_kv_cache_reuse:False,batching_strategy:inflight_fused_batching,max_queue_delay_microseconds:0,encoder_input_features_data_type:TYPE_FP16,logits_datatype:TYPE_FP32,"  # noqa: E501
ENDINGS = {
    "python": "tokenizer_dir:${HF_MODEL_PATH},guided_decoding_backend:${GUIDED_DECODING_BACKEND}",
    "tensorrtllm": "guided_decoding_backend:${GUIDED_DECODING_BACKEND},"
    "xgrammar_tokenizer_info_path:${XGRAMMAR_TOKENIZER_INFO_PATH}",
}


def parameters(names):
    line = 'parameters { key: "NAME" value { string_value: "${NAME}" } }\n'
    return "".join(line.replace("NAME", name) for name in names.split())


BATCH = "max_batch_size: ${triton_max_batch_size}\n"
LOGITS = 'output { name: "context_logits" data_type: ${logits_datatype} }\n'
DECOUPLED = "model_transaction_policy { decoupled: ${decoupled_mode} }\n"
TEMPLATES = {
    "preprocessing": "instance_group { count: ${preprocessing_instance_count} }\n"
    + parameters("tokenizer_dir add_special_tokens"),
    "postprocessing": "instance_group { count: ${postprocessing_instance_count} }\n"
    + parameters("tokenizer_dir"),
    "tensorrt_llm_bls": "instance_group { count: ${bls_instance_count} }\n"
    + DECOUPLED
    + LOGITS
    + parameters("accumulate_tokens"),
    "ensemble": LOGITS,
    "tensorrt_llm": 'backend: "${triton_backend}"\n'
    'input { name: "features" data_type: ${encoder_input_features_data_type} }\n'
    "dynamic_batching { max_queue_delay_microseconds: ${max_queue_delay_microseconds}\n"
    "  default_queue_policy { max_queue_size: ${max_queue_size} } }\n"
    + DECOUPLED
    + LOGITS
    + parameters(
        "max_beam_width engine_dir kv_cache_free_gpu_mem_fraction exclude_input_in_output "
        "enable_kv_cache_reuse batching_strategy tokenizer_dir guided_decoding_backend "
        "xgrammar_tokenizer_info_path"
    ),
}


@pytest.mark.parametrize(
    ("backend", "left"),
    [("python", "xgrammar_tokenizer_info_path"), ("tensorrtllm", "tokenizer_dir")],
)
def test_nvidias_lines_as_typed(tmp_path, backend, left):
    (tmp_path / "tools").symlink_to(ROOT / "scripts")
    paths = {name: tmp_path / "llama_ifb" / name / "config.pbtxt" for name in TEMPLATES}
    for name, path in paths.items():
        path.parent.mkdir(parents=True)
        path.write_text(BATCH + TEMPLATES[name])
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_MODEL_PATH": "hf_models/TinyLlama-1.1B-Chat-v1.0",
        "ENGINE_PATH": "trt_engines/tiny_llama_1b/1-gpu/fp16",
        "XGRAMMAR_TOKENIZER_INFO_PATH": "tokenizer_info/xgrammar_tokenizer_info.json",
        "GUIDED_DECODING_BACKEND": "xgrammar",
        "TRITON_BACKEND": backend,
    }
    command = ["bash", "-ec", SHARED_LINES + ENGINE_LINE + ENDINGS[backend]]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
    notes = result.stderr.splitlines()
    assert notes[0] == "llama_ifb/preprocessing/config.pbtxt:4: ${add_special_tokens} is left"
    assert [left in note for note in notes] == [False, True]

    configs = {name: parse_config(path.read_text(), path) for name, path in paths.items()}
    assert {config.max_batch_size for config in configs.values()} == {64}
    engine = configs["tensorrt_llm"]
    assert (engine.backend, engine.model_transaction_policy.decoupled) == (backend, True)
    assert engine.parameters["engine_dir"].string_value == env["ENGINE_PATH"]
    assert engine.parameters["guided_decoding_backend"].string_value == "xgrammar"


def test_without_in_place_it_prints_and_names_what_would_break_the_load(tmp_path):
    path = tmp_path / "config.pbtxt"
    path.write_text(f"# Fill ${{this}}, it's easy\n{BATCH}{LOGITS}")
    result = run_script("scripts/fill_template.py", path, "triton_max_batch_size:8")
    assert "max_batch_size: 8\n" in result.stdout
    assert BATCH in path.read_text()
    assert result.stderr.count("\n") == 1
    assert "config.pbtxt:3: ${logits_datatype} is left; Triton cannot load" in result.stderr


def test_values_with_commas_colons_and_quotes_stay_text():
    values = parse_substitutions(r'ids:0\,1,path:s3://a "b" \\ é $x ${ids},empty:,')
    assert values == {"ids": "0,1", "path": r's3://a "b" \ é $x ${ids}', "empty": ""}
    config = parse_config(fill_placeholders(parameters("ids path empty"), values), "")
    assert {key: value.string_value for key, value in config.parameters.items()} == values


@pytest.mark.parametrize(
    ("substitutions", "message"),
    [
        ("triton_max_batchsize:8", "no placeholder named 'triton_max_batchsize'"),
        ("triton_max_batch_size:0,1", "not key:value"),
        (":8", "not key:value"),
        ("triton_max_batch_size:", "triton_max_batch_size is empty"),
    ],
)
def test_a_mistake_is_named_and_the_file_is_kept(tmp_path, substitutions, message):
    path = tmp_path / "config.pbtxt"
    path.write_text(BATCH)
    with pytest.raises(SetupError, match=message):
        fill_file(path, parse_substitutions(substitutions), in_place=True)
    assert path.read_text() == BATCH


def test_a_result_that_triton_cannot_parse_is_reported(tmp_path, capsys):
    path = tmp_path / "config.pbtxt"
    path.write_text(BATCH)
    fill_file(path, {"triton_max_batch_size": "many"}, in_place=False)
    assert "no valid Triton model config: 1:17" in capsys.readouterr().err


def test_a_key_that_was_filled_before_is_reported(tmp_path, capsys):
    path = tmp_path / "config.pbtxt"
    path.write_text(parameters("engine_dir"))
    for value in ("first", "second"):
        fill_file(path, {"engine_dir": value}, in_place=True)
    assert "engine_dir was not set" in capsys.readouterr().err


def test_a_file_from_windows_behind_a_link(tmp_path):
    path, link = tmp_path / "config.pbtxt", tmp_path / "link.pbtxt"
    path.write_bytes(codecs.BOM_UTF8 + BATCH.replace("\n", "\r\n").encode())
    path.chmod(0o640)
    link.symlink_to(path)
    fill_file(link, {"triton_max_batch_size": "8"}, in_place=True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"max_batch_size: 8\n", 0o640)
