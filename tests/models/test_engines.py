"""Engine builds, against stand-ins for TensorRT-LLM."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from jackstay.backends.gpus import Gpu, visible_gpus
from jackstay.backends.memory import estimate_memory
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.config import BuildOptions
from jackstay.models.cache import Manifest
from jackstay.models.sources import fetch_checkpoint
from tests.models.conftest import edit_json, run_script

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}


def planned_flags(result):
    assert result.error is None
    line = next(line for line in result.out.splitlines() if ". trtllm-build" in line)
    words = shlex.split(line)[2:]
    return dict(zip(words[::2], words[1::2], strict=True))


def test_the_defaults_cover_nvidias_recipe(jackstay, llama):
    edit_json(llama / "config.json", dtype="bfloat16")
    recipe = {
        "--remove_input_padding": "enable",
        "--gpt_attention_plugin": "float16",
        "--context_fmha": "enable",
        "--gemm_plugin": "float16",
        "--kv_cache_type": "paged",
        "--max_batch_size": "64",
        "--use_paged_context_fmha": "enable",
    }
    planned = planned_flags(jackstay("build", llama, "--backend", "cpp", "--dry-run"))
    assert recipe.items() <= planned.items()


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("", {"--gemm_plugin": "bfloat16", "--gpt_attention_plugin": "bfloat16"}),
        ("--quantization fp8", {"--gemm_plugin": "disable"}),
        ("--max-seq-len 100 --max-batch-size 2", {"--max_num_tokens": "200"}),
        ("--max-beam-width 4", {"--max_beam_width": "4"}),
        ("--max-batch-size 9000", {"--max_num_tokens": "9000"}),
        ("--dtype float32", {"--context_fmha": "disable", "--max_input_len": "2047"}),
    ],
)
def test_dependent_flags_are_derived(jackstay, qwen, options, flags):
    edit_json(qwen / "config.json", dtype="bfloat16")
    result = jackstay("build", qwen, "--backend", "python", "--dry-run", *options.split())
    assert flags.items() <= planned_flags(result).items()


def test_pytorch_s_memory_is_estimated_for_the_checkpoint_s_type(jackstay, llama):
    def estimate_kv_kib(dtype):
        edit_json(llama / "config.json", dtype=dtype)
        plan = jackstay("build", llama, "--backend", "pytorch", "--dry-run").out
        return float(re.search(r"sequence of 2048 tokens +([\d.]+) KiB", plan)[1])

    edit_json(llama / "config.json", num_hidden_layers=1)
    assert estimate_kv_kib("float32") == 2 * estimate_kv_kib("bfloat16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backend cpp --tensor-parallel 3", "Use 1, 2, 4,"),
        ("--backend cpp --pipeline-parallel 3", "above the 2 layers"),
        ("--backend pytorch --pipeline-parallel 2", "guided requests would soon start to fail"),
        ("--backend pytorch --dtype float16", "runs a checkpoint in its own type"),
        ("--backend pytorch --max-beam-width 2", "only TensorRT engines"),
        ("--backend cpu --max-beam-width 2", "only TensorRT engines"),
        ("--backend cpp --max-seq-len 4096", "above the context of llama, 2048"),
        ("--backend cpp --max-num-tokens 32", "below the batch size"),
        ("--backend cpp --calibration-dataset texts", "only fp8 and awq"),
        ("--backend cpp --dtype float32 --quantization int8", "needs --dtype float16"),
        ("--backend pytorch --quantization int4", "does not quantize"),
        ("--backend cpu --quantization fp8", "no --quantization fp8"),
        ("--backend cpu --dtype bfloat16", "no --dtype bfloat16"),
        ("--backend cpu --tensor-parallel 2", "need a GPU backend"),
        ("--backend cpu --revision main", "is a folder"),
    ],
)
def test_options_that_cannot_work_are_refused(jackstay, llama, options, message):
    assert message in jackstay("build", llama, "--dry-run", *options.split()).error


def test_two_ranks_are_built_as_planned_and_cached_by_gpu(jackstay, llama, gpu_machine):
    standins = gpu_machine()
    model = llama.rename(llama.with_name("avila"))  # upstream takes this path for a VILA model
    command = ["build", model, "--backend", "cpp", "--tensor-parallel", 2, "--quantization", "int4"]
    plan = jackstay(*command, "--dry-run")
    assert not standins.events("convert")

    engine = Path(jackstay(*command).out.strip())
    assert str(engine) in plan.out
    conversions = [(e["rank"], e["tp_size"], e["quant_algo"]) for e in standins.events("convert")]
    assert conversions == [(0, 2, "W4A16"), (1, 2, "W4A16")]
    assert shlex.join(["trtllm-build", *standins.events("build")[0]["argv"]]) in plan.out
    assert EngineConfig.read(engine).world_size == 2
    manifest = Manifest.read(engine)
    assert set(manifest.file_sizes) == {"config.json", "rank0.engine", "rank1.engine"}
    assert (manifest.recipe.tensorrt_llm, manifest.recipe.gpu) == ("1.2.1", "NVIDIA H100 80GB HBM3")

    command[3] = "python"
    assert jackstay(*command).out.strip() == str(engine)
    assert len(standins.events("build")) == 1
    edit_json(standins.folder / "machine.json", gpu_name="NVIDIA L40S")
    assert str(engine) not in jackstay(*command, "--dry-run").out


def test_a_calibrated_build_converts_once(jackstay, llama, gpu_machine, tmp_path, monkeypatch):
    standins = gpu_machine()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    options = "--quantization awq --pipeline-parallel 2 --calibration-dataset texts"
    assert jackstay("build", llama, "--backend", "cpp", *options.split()).error is None
    [event] = standins.events("quantize")
    assert (event["quant_algo"], event["calib_dataset"]) == ("W4A16_AWQ", str(tmp_path / "texts"))


@pytest.mark.parametrize(("status", "message"), [(3, "status 3"), (0, "config.json is missing")])
def test_a_failed_build_leaves_no_engine_and_no_repository(
    jackstay, llama, gpu_machine, cache, tmp_path, status, message
):
    (gpu_machine().bin / "trtllm-build").write_text(f"#!/bin/sh\nexit {status}\n")
    assert message in jackstay("repo", llama, "--backend", "cpp", "-o", tmp_path / "out").error
    assert not (tmp_path / "out").exists()
    assert not list(cache.glob("builds/*-tensorrt-*"))


def test_a_model_that_cannot_fit_is_refused_with_a_length_that_can(jackstay, llama, gpu_machine):
    standins = gpu_machine()
    smi = "echo 'GPU-1, NVIDIA L4, 23034, 8.9'"
    (standins.bin / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    edit_json(llama / "config.json", **LLAMA_8B)
    error = jackstay("build", llama, "--backend", "cpp").error
    assert not standins.events("convert")
    length = error.partition("--max-seq-len ")[2].partition(",")[0]
    assert 16384 < int(length) < 65536
    dry_run = ["build", llama, "--backend", "cpp", "--dry-run"]
    assert "would not fit" in jackstay(*dry_run).out
    assert "would not fit" not in jackstay(*dry_run, "--max-seq-len", length).out


def test_the_estimate_agrees_with_a_known_model(llama):
    edit_json(llama / "config.json", **LLAMA_8B)
    checkpoint = fetch_checkpoint(llama)
    whole = estimate_memory(checkpoint, BuildOptions())
    assert whole.weights == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    assert whole.kv_per_token == 128 * 1024
    split = estimate_memory(checkpoint, BuildOptions(tensor_parallel=16, pipeline_parallel=2))
    assert (split.weights, split.kv_per_token) == (whole.weights // 32, 8 * 1024)


@pytest.mark.parametrize(
    ("capability", "options", "message"),
    [
        ("8.6", "--quantization fp8", "Ada"),
        ("10.0", "--quantization int8", "Use fp8"),
        ("7.5", "--dtype bfloat16", "--dtype float16"),
    ],
)
def test_what_the_gpu_lacks_is_refused(jackstay, llama, gpu_machine, capability, options, message):
    smi = f"echo 'GPU-1, A GPU, [N/A], {capability}'"
    (gpu_machine(version=None).bin / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    command = ["build", llama, "--backend", "cpp", "--dry-run", *options.split()]
    assert message in jackstay(*command).error


@pytest.mark.parametrize(("chosen", "count"), [("1", 1), ("0,1", 2), ("0,7,1", 1), ("-1", 0)])
def test_cuda_visible_devices(gpu_machine, monkeypatch, chosen, count):
    gpu_machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert len(visible_gpus()) == count


def test_a_driver_that_refuses_the_query_still_shows_its_gpus(gpu_machine):
    listing = "echo 'GPU 0: Tesla T4 (UUID: GPU-a)'; echo '  MIG 1g.5gb Device 0: (UUID: MIG-b)'"
    (gpu_machine().bin / "nvidia-smi").write_text(
        f'#!/bin/sh\n[ "$1" = -L ] || exit 2\n{listing}\n'
    )
    assert visible_gpus() == [Gpu("GPU-a", "Tesla T4")]


def test_a_model_repository_is_no_tensorrt_llm(tmp_path, monkeypatch):
    (tmp_path / "tensorrt_llm").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert machine.tensorrt_llm_version() is None


@pytest.mark.parametrize("extra", [None, "consolidated.safetensors"])
def test_the_converter_gets_the_folder_itself_unless_it_would_misread_it(
    jackstay, llama, gpu_machine, extra
):
    standins = gpu_machine()
    if extra:
        (llama / extra).touch()
    assert jackstay("build", llama, "--backend", "cpp").error is None
    assert (standins.events("convert")[0]["model"] == str(llama)) == (extra is None)


def test_the_converter_sees_no_code_and_no_stray_weights(llama):
    edit_json(llama / "config.json", auto_map={"AutoConfig": "acme/other--code.Config"})
    (llama / "code.py").touch()
    (llama / "consolidated.safetensors").touch()
    for is_trusted in (False, True):
        view = llama.with_name(f"view-{is_trusted}")
        fetch_checkpoint(llama, trust_remote_code=is_trusted).link_into(view)
        config = json.loads((view / "config.json").read_text())
        assert ("auto_map" in config) == (view / "code.py").exists() == is_trusted
        assert [path.name for path in view.glob("*.safetensors")] == ["model.safetensors"]


def convert(model, output, flags=""):
    arguments = ["--model_dir", model, "--output_dir", output, *flags.split()]
    return run_script("build_engine/convert_checkpoint.py", *arguments)


def test_convert_checkpoint_script(llama, gpu_machine, tmp_path):
    standins, output = gpu_machine(), tmp_path / "new" / "checkpoint"
    flags = "--dtype float16 --tp_size 2 --use_weight_only --weight_only_precision int8 --workers 2"
    assert convert(llama, output, flags).returncode == 0
    config = json.loads((output / "config.json").read_text())
    assert (config["dtype"], config["quantization"]["quant_algo"]) == ("float16", "W8A16")
    assert len(list(output.glob("rank*.safetensors"))) == 2

    assert convert(llama, output, "--use_fp8 --fp8_kv_cache --calib_size 8").returncode == 0
    [event] = standins.events("quantize")
    assert (event["kv_cache_quant_algo"], event["calib_batches"]) == ("FP8", 8)
    assert sorted(path.name for path in output.iterdir()) == ["config.json", "rank0.safetensors"]

    original = (llama / "config.json").read_text()
    assert "another output folder" in convert(llama, llama).stderr
    assert (llama / "config.json").read_text() == original


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--smoothquant 0.5", "not supported: --smoothquant"),
        ("--weight_only_precision int4", "needs --use_weight_only"),
        ("", "needs TensorRT-LLM"),
    ],
)
def test_convert_checkpoint_script_refuses_by_name(llama, tmp_path, flags, message):
    result = convert(llama, tmp_path / "out", flags)
    assert result.returncode != 0
    assert message in result.stderr
