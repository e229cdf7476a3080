"""scripts/launch_triton_server.py and `jackstay stop`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.server_load import write_with_model
from jackstay.config import Deployment
from jackstay.errors import SetupError
from jackstay.launch.repository import Repository
from jackstay.repository.render import write_repository
from tests.launch.traces import Traces, eventually, occupying, start_requests, status_of
from tests.models.conftest import ROOT, run_script
from tests.servers import JACKSTAY, SMALL_CPU, Server, free_ports, run_jackstay
from tests.tiny_models import make_tiny_qwen

LAUNCHER = "scripts/launch_triton_server.py"
ODD_NAME = "it's my ${repository}"
NO_EXPIRY = httpx.Limits(keepalive_expiry=None)
OWN_CONFIG = """
backend: "python"
input { name: "word" data_type: TYPE_STRING dims: 1 }
output { name: "word" data_type: TYPE_STRING dims: 1 }
instance_group { kind: KIND_CPU }
parameters { key: "optional" value { string_value: "${left_as_it_is}" } }
"""
OWN_MODEL = """
import subprocess
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        open("relative.txt")
        subprocess.Popen(["sleep", "300"], start_new_session=True)

    def execute(self, requests):
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""
CARELESS_MODEL = """
import numpy
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            text = pb_utils.Tensor("text_output", numpy.array([b"whatever"], object))
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(pb_utils.InferenceResponse([text]), final)
"""
ENGINE_CONFIG = {
    "backend": "tensorrtllm",
    "max_batch_size": "8",
    "gpt_model_path": "engine",
    "guided_decoding_backend": "xgrammar",
    "xgrammar_tokenizer_info_path": __file__,
    "tokenizer_dir": "${tokenizer_dir}",
    "lora_prefetch_dir": "${lora_prefetch_dir}",
}


def launcher_flags(repository, ports):
    names = ("http", "grpc", "metrics")
    flags = [f"--{name}_port={port}" for name, port in zip(names, ports, strict=False)]
    return [f"--model_repo={repository}", *flags]


@pytest.fixture
def launch(own_tmpdir, tmp_path):
    def run(repository, *flags):
        ports = free_ports(4)
        flags = [*launcher_flags(repository, ports), *flags]
        result = run_script(LAUNCHER, *flags, env=os.environ | own_tmpdir, cwd=tmp_path)
        return result, Server(None, ports, None)

    yield run
    if any(Path(own_tmpdir["TMPDIR"]).glob("jackstay-server-*")):
        run_jackstay("stop", "--all", env=own_tmpdir)


@pytest.fixture
def foreground(own_tmpdir, tmp_path):
    processes = []

    def start(repository):
        flags = [*launcher_flags(repository, free_ports(3)), "--foreground"]
        process = subprocess.Popen(
            [sys.executable, ROOT / LAUNCHER, *flags],
            cwd=tmp_path,
            env=os.environ | own_tmpdir,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        assert any(line.startswith("Ready") for line in process.stdout)
        return process, Traces(process.pid)

    yield start
    for process in processes:
        process.kill()


@pytest.fixture
def own_repository(tmp_path):
    """One that jackstay did not write. Its model reads a relative path and starts a daemon."""
    (model := tmp_path / "own/echo/1").mkdir(parents=True)
    (model / "model.py").write_text(OWN_MODEL)
    (model.parent / "config.pbtxt").write_text(OWN_CONFIG)
    (tmp_path / "relative.txt").touch()
    return "own"


def test_it_returns_when_ready_and_stop_drains_the_chosen_server(
    launch, tiny_model, tiny_env, own_tmpdir, own_repository, tmp_path
):
    flags = [*SMALL_CPU, "--max-batch-size=1", "--output", tmp_path / ODD_NAME]
    assert run_jackstay("repo", tiny_model, *flags, env=tiny_env).returncode == 0
    launched, server = launch(f"{ODD_NAME}/", "--world_size=1", "--exit_timeout=200")
    assert launched.returncode == 0, launched.stderr
    _, other = launch(own_repository, "--no-mpi", "--force")
    echo = httpx.post(f"{other.http_url}/v2/models/echo/generate", json={"word": "hi"}, timeout=60)
    assert echo.json()["word"] == "hi"

    undecided = run_jackstay("stop", env=own_tmpdir)
    assert undecided.returncode == 1
    traces = Traces(int(re.search(r"tiny on HTTP port \d+ \(process (\d+)", undecided.stderr)[1]))
    kept_open = httpx.Client(
        base_url=f"{server.http_url}/v2/models/ensemble", timeout=60, limits=NO_EXPIRY
    )
    kept_open.get("/ready")
    _, *stop = shlex.split(launched.stdout.partition("Stop it with: ")[2])
    with occupying(server):
        requests = start_requests(server, [server.http_url, server.grpc_url], num_tokens=20)
        stopping = subprocess.Popen([*JACKSTAY, *stop], env=os.environ | own_tmpdir)
        eventually(lambda: status_of(f"{server.http_url}/v2/health/ready") != 200)
        late = {"text_input": "Hi", "max_tokens": 1, "timeout_s": 0.1}
        eventually(lambda: "[unavailable]" in kept_open.post("/generate", json=late).text)
    assert stopping.wait() == 0
    assert [request.result().num_output_tokens for request in requests] == [20] * 2
    assert traces.left() == []

    assert status_of(f"{other.http_url}/v2/health/ready") == 200
    assert "Stopped" in run_jackstay("stop", env=own_tmpdir).stdout
    assert status_of(f"{other.http_url}/v2/health/ready") is None
    assert run_jackstay("stop", env=own_tmpdir).stdout == "No server is running.\n"


def test_a_failed_load_is_passed_on(launch, own_repository, tmp_path, own_tmpdir):
    (tmp_path / "relative.txt").unlink()
    result, _ = launch(own_repository, "--log")
    assert result.returncode == 1
    assert "No such file or directory: 'relative.txt'" in result.stderr
    assert "relative.txt" in (tmp_path / "triton_log.txt").read_text()
    assert not list(Path(own_tmpdir["TMPDIR"]).glob("jackstay-server-*"))


def test_a_stub_that_crashes_as_it_starts_ends_the_launch(launch, own_repository, tmp_path):
    (tmp_path / "own/echo").rename(tmp_path / "own/two words")
    result, _ = launch(own_repository)
    assert result.returncode == 1
    assert "crashed as it started" in result.stderr


def test_in_the_foreground_it_ends_when_the_runtime_reports_its_death(foreground, tmp_path):
    model = make_tiny_qwen(tmp_path / "qwen")
    deployment = Deployment(model="scripted", backend="cpu", checkpoint_dir=model, max_seq_len=64)
    write_with_model(deployment, tmp_path / "scripted", "tests.server.scripted_model:ScriptedModel")
    process, traces = foreground("scripted")
    (model / "dead").touch()
    assert "error: The runtime failed: The engine is gone." in process.communicate()[0]
    assert process.returncode == 1
    assert traces.left() == []


def test_stop_clears_a_server_whose_supervisor_and_keeper_were_killed(
    foreground, own_repository, own_tmpdir
):
    process, traces = foreground(own_repository)
    assert traces.find("sleep") in traces.left()
    traces.find("jackstay.launch.workspace").kill()
    process.kill()
    process.wait()
    assert traces.triton in traces.left()
    assert run_jackstay("stop", env=own_tmpdir).returncode == 0
    assert traces.left() == []


def test_a_server_that_ignores_guides_is_never_announced(launch, llama, tmp_path):
    deployment = Deployment(model="careless", backend="cpu", checkpoint_dir=llama, max_seq_len=64)
    write_repository(deployment, tmp_path / "careless")
    for model in (tmp_path / "careless").glob("*/1/model.py"):
        model.write_text(CARELESS_MODEL)
    result, server = launch("careless")
    assert result.returncode == 1
    assert re.search("A first guided request failed: .*whatever", result.stderr)
    assert status_of(f"{server.http_url}/v2/health/ready") is None


def test_an_unsupported_flag_is_refused_by_name(launch):
    result, _ = launch("any", "--multi-model")
    assert result.returncode == 2
    assert "does not support --multi-model" in result.stderr


def write_engine_config(folder, **changes):
    values = ENGINE_CONFIG | changes
    lines = [
        f'backend: "{values.pop("backend")}"',
        f"max_batch_size: {values.pop('max_batch_size')}",
    ]
    lines += [
        f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}' for k, v in values.items()
    ]
    (folder / "tensorrt_llm").mkdir()
    (folder / "tensorrt_llm/config.pbtxt").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_batch_size": "${batch}"}, r"config.pbtxt:2: \$\{batch\} .* cannot read the file"),
        ({"backend": "${triton_backend}"}, r"config.pbtxt:1: \$\{triton_backend\}"),
        ({"gpt_model_path": "${engine_dir}"}, "the engine cannot be found"),
        ({"guided_decoding_backend": "${guided_decoding_backend}"}, "silently be off"),
        ({"xgrammar_tokenizer_info_path": "${xgrammar_tokenizer_info_path}"}, "silently be off"),
        ({"xgrammar_tokenizer_info_path": ""}, "is no file"),
        ({"guided_decoding_backend": "llguidance"}, "only xgrammar"),
        ({"backend": "python"}, "the tokenizer cannot be found"),
        ({"max_batch_size": "many"}, "no valid Triton model config"),
    ],
)
def test_a_repository_that_would_break_or_drop_guides_is_refused(tmp_path, changes, message):
    write_engine_config(tmp_path, **changes)
    with pytest.raises(SetupError, match=message):
        Repository.read(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "backend": "python",
            "tokenizer_dir": "model",
            "xgrammar_tokenizer_info_path": "${xgrammar_tokenizer_info_path}",
        },
    ],
)
def test_placeholders_that_nvidias_walkthrough_leaves_are_accepted(tmp_path, changes):
    write_engine_config(tmp_path, **changes)
    assert Repository.read(tmp_path).engine_config.max_batch_size == 8


def test_a_folder_without_models_is_no_repository(tmp_path):
    with pytest.raises(SetupError, match="is no model repository"):
        Repository.read(tmp_path)
