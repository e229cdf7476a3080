from typing import get_args

import pytest

from jackstay.backends import BACKENDS, get_backend
from jackstay.backends.prepare import prepare
from jackstay.backends.trtllm.machine import CONTAINER
from jackstay.config import BackendName, CpuOptions, GpuOptions, ModelSettings
from jackstay.errors import SetupError
from tests.models.conftest import edit_json


def chosen(jackstay, model):
    result = jackstay("build", model, "--dry-run")
    assert result.error is None
    return result.err


def test_the_registry_and_the_settings_agree():
    assert set(BACKENDS) == set(get_args(BackendName))
    taken = set().union(*(get_backend(name).options for name in BACKENDS))
    assert taken == {*CpuOptions.model_fields, *GpuOptions.model_fields}


def test_without_triton_cpp_is_passed_over_and_refused_by_name(llama, gpu_machine):
    standins = gpu_machine()
    with pytest.raises(SetupError, match="cpp backend runs only inside Triton"):
        prepare(llama, ModelSettings(backend="cpp"))
    assert not standins.events("convert")
    deployment = prepare(llama, ModelSettings())
    assert deployment.backend == "python"
    adopting = ModelSettings(engine_dir=deployment.engine_dir)
    assert prepare(llama, adopting).backend == "python"
    assert prepare(llama, adopting, ["python", "tensorrtllm"]).backend == "cpp"


def test_without_a_gpu(jackstay, llama):
    assert "Backend: cpu, because no NVIDIA GPU" in chosen(jackstay, llama)


def test_in_nvidias_container(jackstay, llama, gpu_machine, monkeypatch):
    gpu_machine()
    assert "Backend: cpp, because" in chosen(jackstay, llama)
    monkeypatch.delenv("JACKSTAY_BACKEND_DIR")
    assert "Backend: python, because" in chosen(jackstay, llama)


@pytest.mark.parametrize(
    ("version", "change", "reason"),
    [
        ("1.3.0rc29", {}, "engines are gone"),
        ("1.2.1", {"architectures": ["GptOssForCausalLM"]}, "no engine for GptOssForCausalLM"),
        ("1.2.1", {"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
    ],
)
def test_pytorch_is_chosen_but_never_fallen_back_on(
    jackstay, llama, gpu_machine, version, change, reason
):
    gpu_machine(version=version)
    edit_json(llama / "config.json", **change)
    result = jackstay("build", llama)
    assert "Backend: pytorch" in result.err
    assert reason in result.err
    assert result.out.strip() == str(llama)
    error = jackstay("build", llama, "--backend", "cpp").error
    assert reason in error
    assert "--backend pytorch" in error


def test_a_gpu_without_tensorrt_llm_stops(jackstay, llama, gpu_machine):
    gpu_machine(version=None)
    error = jackstay("build", llama).error
    assert "docker run" in error
    assert CONTAINER in error
    assert "--backend cpu" in error
    assert jackstay("build", llama, "--backend", "cpu").error is None
    assert "trtllm-build" in jackstay("build", llama, "--dry-run").out


def test_pytorch_needs_a_recent_release(jackstay, llama, gpu_machine):
    gpu_machine(version="1.1.0")
    assert "1.2 or later" in jackstay("build", llama, "--backend", "pytorch").error


def test_pytorch_would_run_a_models_code_and_so_needs_the_flag(jackstay, llama):
    edit_json(llama / "config.json", auto_map={"AutoConfig": "own.Config"})
    command = ["build", llama, "--backend", "pytorch", "--dry-run"]
    assert "--trust-remote-code" in jackstay(*command).error
    assert jackstay(*command, "--trust-remote-code").error is None
