import json
import shutil
import sys
from contextlib import ExitStack, closing

import pytest

from jackstay.backends import load_runtime
from jackstay.config import Deployment, GpuOptions
from jackstay.core.runtime import Job
from jackstay.models.tokenizer import Tokenizer
from tests.gpu.chain import follow_chain
from tests.gpu.pupil import make_pupil
from tests.servers import run_jackstay
from tests.standins import StandIns


@pytest.fixture(scope="package")
def pupil(tmp_path_factory):
    return make_pupil(tmp_path_factory.mktemp("pupil"))


@pytest.fixture(scope="package")
def tokenizer(pupil):
    return Tokenizer(pupil)


@pytest.fixture(scope="package")
def cache_env(tmp_path_factory):
    return {"JACKSTAY_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="package")
def launch(pupil, cache_env, tmp_path_factory, start_server):
    """`launch(name)` gives a running server of the pupil, which the whole package shares."""
    running = {}

    def start(name):
        backend, _, ranks = name.partition("-")
        folder = tmp_path_factory.mktemp(name)
        standins = StandIns(folder / "machine") if backend != "cpu" else None
        env = cache_env | (standins.env if standins else {})
        if backend == "pytorch":
            flags = ["--backend=pytorch", f"--tensor-parallel={ranks}"]
            server = servers.enter_context(start_server(pupil, *flags, env=env))
        else:
            server = servers.enter_context(follow_chain(folder, pupil, backend, int(ranks), env))
        server.backend, server.standins = backend, standins
        return server

    with ExitStack() as servers:

        def launch(name):
            return running.get(name) or running.setdefault(name, start(name))

        launch.forget = running.pop
        yield launch


@pytest.fixture(params=["cpp-1", "python-2", "pytorch-2"])
def gpu_server(request, launch):
    """Each backend, with its number of GPUs. No test may fail a whole batch."""
    server = launch(request.param)
    num_failures = len(server.standins.events("batch_failure"))
    yield server
    assert server.standins.events("batch_failure")[num_failures:] == []


@pytest.fixture(scope="package")
def engine_dir(pupil, cache_env, tmp_path_factory):
    """A one-GPU engine with room for prompts of 64 tokens."""
    folder = tmp_path_factory.mktemp("engine")
    env = cache_env | StandIns(folder / "machine").env
    flags = ["--backend=python", "--dtype=float32", "--max-num-tokens=64"]
    built = run_jackstay("repo", pupil, *flags, "--output", folder / "repository", env=env)
    assert built.returncode == 0, built.stderr
    return Deployment.read(folder / "repository").engine_dir


@pytest.fixture
def alter_engine(engine_dir, tmp_path):
    """A copy of the engine, as if it had been built with other settings."""

    def alter(**build_config):
        folder = shutil.copytree(engine_dir, tmp_path / "engine")
        config = json.loads((folder / "config.json").read_text())
        config["build_config"] |= build_config
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return alter


@pytest.fixture
def load(pupil, tokenizer, engine_dir):
    """A runtime in this process. It takes the fields of `Deployment` and of `GpuOptions`."""

    def load(backend, **fields):
        gpu = {name: fields.pop(name) for name in GpuOptions.model_fields if name in fields}
        usual = {"checkpoint_dir": pupil, "engine_dir": engine_dir, "max_seq_len": 2048}
        deployment = Deployment(
            model="pupil", backend=backend, gpu=GpuOptions(**gpu), **usual | fields
        )
        return closing(load_runtime(deployment, tokenizer))

    return load


@pytest.fixture
def write(tokenizer):
    async def write(runtime, prompt="Own end:", **job):
        job = Job(tokenizer.encode(prompt), 20, tokenizer.end_token_ids, **job)
        token_ids = [id_ async for update in runtime.generate(job) for id_ in update.token_ids]
        return tokenizer.hf.decode(token_ids)

    return write


@pytest.fixture
def install_standins(tmp_path, monkeypatch):
    """Makes `tensorrt_llm` importable in this process, for one test."""

    def install(**machine):
        standins = StandIns(tmp_path / "machine", **machine)
        monkeypatch.setenv("STANDIN_DIR", standins.env["STANDIN_DIR"])
        monkeypatch.syspath_prepend(standins.folder / "site")
        return standins

    yield install
    drivers = ("jackstay.backends.trtllm.executor", "jackstay.backends.trtllm.llm_api")
    for name in [name for name in sys.modules if name.startswith(("tensorrt_llm", *drivers))]:
        del sys.modules[name]
