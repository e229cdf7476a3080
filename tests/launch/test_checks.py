"""`jackstay doctor`, and the same checks before a launch, on machines made of stand-ins."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest

from jackstay.config import SETTINGS_FILE, Deployment
from jackstay.errors import SetupError
from jackstay.launch import checks
from jackstay.launch.options import ServerOptions
from jackstay.launch.serve import plan_launch
from jackstay.launch.workspace import Workspace
from jackstay.models.cache import MANIFEST_FILE, Manifest, Recipe
from jackstay.repository.render import write_repository
from tests.models.conftest import cache, edit_json
from tests.servers import port_flags, run_jackstay

__all__ = ["cache"]

FREE_PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0, "openai_port": 0}


@pytest.fixture
def make_repository(tmp_path, llama):
    def make(backend, engine_dir=None, **fields):
        (info := tmp_path / "info.json").write_text("{}")
        fields = {"max_batch_size": 8, "max_seq_len": 1024, "tokenizer_info": info} | fields
        deployment = Deployment(
            model="tiny", backend=backend, checkpoint_dir=llama, engine_dir=engine_dir, **fields
        )
        write_repository(deployment, tmp_path / "repository")
        return tmp_path / "repository"

    return make


@pytest.fixture
def refused(jackstay):
    """Both the doctor and a launch must name the fault."""

    def check(repository, pattern):
        result = jackstay("doctor", "--model-repo", repository)
        assert result.error
        assert re.search(f"FAIL .*{pattern}", result.out, re.DOTALL), result.out
        with pytest.raises(SetupError, match=pattern):
            plan_launch(repository, ServerOptions(**FREE_PORTS))

    return check


def record_build(engine_dir, **facts):
    recipe = Recipe(kind="tensorrt", model="tiny", revision="1", settings={}, **facts)
    manifest = Manifest(recipe=recipe, created="2026-01-01T00:00:00Z", file_sizes={})
    (engine_dir / MANIFEST_FILE).write_text(manifest.model_dump_json())


def test_a_machine_without_a_gpu_can_serve_on_its_cpu(jackstay, llama):
    for flags in ([], ["--engine-dir", jackstay("build", llama).out.strip()]):
        result = jackstay("doctor", *flags)
        assert not result.error
        assert "Backend: cpu" in result.out


@pytest.mark.parametrize("backend", ["cpp", "python", "pytorch"])
def test_a_fitting_gpu_machine_passes(gpu_machine, make_engine, make_repository, jackstay, backend):
    gpu_machine()
    engine = make_engine(tp_size=2) if backend != "pytorch" else None
    result = jackstay("doctor", "--model-repo", make_repository(backend, engine, tensor_parallel=2))
    assert not result.error, result.out
    assert "H100" in result.out


def test_a_gpu_without_tensorrt_llm_gets_the_container_command(gpu_machine, jackstay):
    gpu_machine(version=None)
    result = jackstay("doctor")
    assert result.error
    assert re.search(r"docker run .*tritonserver:26.07-trtllm-python-py3", result.out)
    assert "--backend cpu" in result.out
    assert "FAIL  TensorRT-LLM" in jackstay("doctor", "--backend", "cpp").out


def test_an_engine_of_another_version_names_its_container(
    gpu_machine, make_engine, make_repository, refused, jackstay
):
    gpu_machine()
    edit_json((engine := make_engine()) / "config.json", version="1.1.0")
    refused(make_repository("cpp", engine), r"1\.1\.0.*1\.2\.1.*tritonserver:26\.02-trtllm")
    assert "26.02" in jackstay("doctor", "--engine-dir", engine).out


@pytest.mark.parametrize(
    ("facts", "pattern"),
    [
        ({"tensorrt": "10.13.0"}, r"TensorRT 10\.13\.0, and 10\.14"),
        ({"gpu": "NVIDIA A10G"}, "built on NVIDIA A10G and does not fit NVIDIA H100"),
    ],
)
def test_an_engine_from_another_machine(
    gpu_machine, make_engine, make_repository, refused, facts, pattern
):
    gpu_machine()
    record_build(engine := make_engine(), **facts)
    refused(make_repository("python", engine), pattern)


def test_another_xgrammar_than_the_engines(gpu_machine, make_engine, make_repository, refused):
    (record,) = gpu_machine().folder.glob("site/tensorrt_llm-*/METADATA")
    record.write_text(f"{record.read_text()}Requires-Dist: xgrammar==0.1.25\n")
    refused(make_repository("cpp", make_engine()), r"pip install xgrammar==0\.1\.25")


def test_an_engine_where_engines_are_gone(gpu_machine, make_engine, make_repository, refused):
    gpu_machine(version="1.3.0rc29")
    refused(make_repository("python", make_engine()), "--backend pytorch, or .*26.07")


@pytest.mark.parametrize("backend", ["cpp", "pytorch"])
def test_more_ranks_than_visible_gpus(
    gpu_machine, make_engine, make_repository, refused, monkeypatch, backend
):
    gpu_machine(num_gpus=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    engine = make_engine(tp_size=2) if backend == "cpp" else None
    refused(make_repository(backend, engine, tensor_parallel=2), r"2 GPU\(s\).*1 visible")


def test_without_nvidia_smi_a_working_tensorrt_llm_shows_that_there_is_a_gpu(
    gpu_machine, make_repository, refused, jackstay, monkeypatch
):
    standins = gpu_machine()
    (standins.bin / "nvidia-smi").unlink()
    monkeypatch.setenv("PATH", str(standins.bin))
    repository = make_repository("pytorch", tensor_parallel=2)
    assert not jackstay("doctor", "--model-repo", repository).error
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    refused(repository, r"2 GPU\(s\).*1 visible")
    (standins.folder / "machine.json").unlink()  # The import fails, as it does without a driver.
    refused(repository, r"0 visible.*--gpus")


def test_a_wrapper_around_triton_is_left_to_find_the_backends(
    make_repository, tmp_path, monkeypatch
):
    monkeypatch.setattr("jackstay.launch.triton._SYSTEM_HOME", tmp_path)
    (wrapper := tmp_path / "profiled-triton").touch(0o755)
    plan = plan_launch(make_repository("cpu"), ServerOptions(**FREE_PORTS), program=str(wrapper))
    command = plan.triton_command(
        Workspace(tmp_path), plan.triton.link_backends(tmp_path / "links")
    )
    assert command[0] == str(wrapper)
    assert "--backend-directory" not in " ".join(command)


def test_serve_counts_the_gpus_before_it_builds(gpu_machine):
    gpu_machine(num_gpus=2)
    result = run_jackstay("serve", "no-such-model", "--tensor-parallel=4", *port_flags([0] * 4))
    assert "needs 4 GPU(s)" in result.stderr


def test_the_world_size_is_the_engines(gpu_machine, make_engine, make_repository):
    gpu_machine()
    repository = make_repository("cpp", make_engine(tp_size=2), tensor_parallel=2)
    assert plan_launch(repository, ServerOptions(**FREE_PORTS)).world_size == 2
    with pytest.raises(SetupError, match="Pass --world_size 2"):
        plan_launch(repository, ServerOptions(**FREE_PORTS), world_size=1)


@pytest.mark.parametrize("limit", ["max_batch_size", "max_seq_len"])
def test_a_limit_above_the_engines(gpu_machine, make_engine, make_repository, refused, limit):
    gpu_machine()
    repository = make_repository("python", make_engine())
    edit_json(repository / SETTINGS_FILE, **{limit: 2048})
    refused(repository, f"{limit} is 2048, but the engine's limit")


def test_kv_reuse_on_an_engine_that_cannot(gpu_machine, make_engine, make_repository, refused):
    gpu_machine()
    engine = make_engine(plugins={"use_paged_context_fmha": False})
    refused(make_repository("cpp", engine), "--use_paged_context_fmha enable")


def test_a_kv_cache_too_small_for_one_sequence(gpu_machine, make_repository, refused):
    gpu_machine()
    repository = make_repository("pytorch", gpu={"kv_cache_fraction": 1e-7})
    refused(repository, "could not hold one sequence.*--kv-cache-fraction 0.9")


def test_a_missing_backend_library(gpu_machine, make_engine, make_repository, refused, monkeypatch):
    gpu_machine()
    monkeypatch.delenv("JACKSTAY_BACKEND_DIR")
    refused(make_repository("cpp", make_engine()), r"libtriton_tensorrtllm\.so.*26\.07")


def test_too_little_shared_memory(gpu_machine, make_repository, refused, jackstay, monkeypatch):
    gpu_machine()
    dockers_default = SimpleNamespace(free=64 << 20)
    monkeypatch.setattr(checks.shutil, "disk_usage", lambda _: dockers_default)
    assert not jackstay("doctor", "--model-repo", make_repository("pytorch")).error
    refused(make_repository("pytorch", tensor_parallel=2), "64.0 MiB free.*--shm-size 2g")


def test_a_moved_engine(make_repository, refused, tmp_path):
    refused(make_repository("cpu", tmp_path / "gone"), "gone, which is missing")


def test_several_ranks_listen_once_and_share_no_memory_names(
    gpu_machine, make_engine, make_repository, tmp_path
):
    gpu_machine()
    repository = make_repository("cpp", make_engine(tp_size=2), tensor_parallel=2)
    plan = plan_launch(repository, ServerOptions(**FREE_PORTS))
    leader, worker = " ".join(plan.triton_command(Workspace(tmp_path / "name"), tmp_path)).split(
        " : "
    )
    assert "--grpc-port" in leader
    assert "-port" not in worker
    assert all(f"--allow-{name}=false" in worker for name in ("http", "grpc", "metrics"))
    assert "prefix-name=name_0_" in leader
    assert "prefix-name=name_1_" in worker


def test_a_command_survives_a_wrapper_that_does_not_quote_it(
    gpu_machine, make_repository, tmp_path
):
    wrapper = gpu_machine(num_gpus=2).bin / "trtllm-llmapi-launch"
    wrapper.write_text('#!/bin/bash\ntask="${@:1}"\n$task\n')
    wrapper.chmod(0o755)
    repository = make_repository("pytorch", tensor_parallel=2)
    plan = plan_launch(repository, ServerOptions(nodes="here,there", **FREE_PORTS))
    words = ["--log-file=/my logs/*", 'a "b" $HOME \\_ #c', "tab\tand\nline", ""]
    printed = subprocess.check_output(plan._wrap(["printf", "%s|", *words]), text=True)
    assert printed.split("|")[:-1] == words


def test_pytorch_across_nodes(gpu_machine, make_engine, make_repository, tmp_path):
    standins = gpu_machine(num_gpus=2)
    repository = make_repository("pytorch", tensor_parallel=4)
    options = ServerOptions(nodes="here, there", **FREE_PORTS)
    with pytest.raises(SetupError, match="need trtllm-llmapi-launch on PATH"):
        plan_launch(repository, options)
    (standins.bin / "trtllm-llmapi-launch").touch(0o755)

    command = plan_launch(repository, options).triton_command(Workspace(tmp_path), tmp_path)
    assert command[0] == "mpirun"
    assert command[command.index("--host") + 1] == "here:2,there:2"
    assert len(re.findall(r"-n 1 trtllm-llmapi-launch \S*tritonserver", " ".join(command))) == 4

    stages = make_repository("pytorch", tensor_parallel=2, pipeline_parallel=2)
    with pytest.raises(SetupError, match="--pipeline-parallel cannot be used"):
        plan_launch(stages, options)
    repository = make_repository("pytorch", tensor_parallel=4)
    with pytest.raises(SetupError, match="cannot be split over 3 nodes"):
        plan_launch(repository, ServerOptions(nodes="a,b,c", **FREE_PORTS))
    with pytest.raises(SetupError, match="--nodes needs --backend pytorch"):
        plan_launch(make_repository("cpp", make_engine(tp_size=2), tensor_parallel=2), options)


def test_the_systems_triton_comes_first_and_must_embed_our_python(jackstay, tmp_path, monkeypatch):
    home = tmp_path / "tritonserver"
    (home / "bin").mkdir(parents=True)
    (home / "bin/tritonserver").touch(0o755)
    (backend := home / "backends/python").mkdir(parents=True)
    (backend / "libtriton_python.so").touch()
    (backend / "triton_python_backend_stub").write_bytes(b"\0libpython3.10.so.1.0\0")
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    assert f"{home}/bin/tritonserver embeds Python 3.10" in jackstay("doctor").out


def test_an_unreadable_engine_is_reported_once(gpu_machine, jackstay, tmp_path):
    gpu_machine()
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "LlamaForCausalLM"}))
    assert jackstay("doctor", "--engine-dir", tmp_path).out.count("not an engine") == 1
