"""The in-process runtimes on the stand-ins, without Triton: other releases, limits and health."""

import asyncio
from contextlib import closing

import pytest

from jackstay.backends import load_runtime
from jackstay.backends.trtllm import watchdog
from jackstay.backends.trtllm.cpp import find_grpc_address
from jackstay.backends.trtllm.orders import make_order
from jackstay.config import Deployment, GpuOptions
from jackstay.core.runtime import Job
from jackstay.errors import RequestError, ServerError, SetupError
from jackstay.guides import Compiler, Guide
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import SamplingParams


@pytest.fixture(scope="module")
def tokenizer(pupil):
    return Tokenizer(pupil)


@pytest.fixture
def load(pupil, tokenizer, engine_dir):
    def load(backend, **gpu):
        deployment = Deployment(
            model="pupil",
            backend=backend,
            checkpoint_dir=pupil,
            engine_dir=engine_dir,
            max_seq_len=2048,
            gpu=GpuOptions(**gpu),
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
def quick_probes(monkeypatch):
    monkeypatch.setattr(watchdog, "PROBE_INTERVAL_S", 0.02)


async def wait_for_bad_health(runtime):
    while True:
        runtime.check_health()
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0rc29", "1.4.0rc1"])
def test_pytorch_takes_a_sampler_that_honours_bad_words(
    install_standins, load, tokenizer, write, version
):
    install_standins(version=version)
    job = {"bad_words": (tuple(tokenizer.encode(" one two")),)}
    with load("pytorch") as runtime:
        assert " one two" not in asyncio.run(write(runtime, **job))


def test_pytorch_needs_nothing_beyond_the_stable_api(
    install_standins, load, tokenizer, write, monkeypatch
):
    standins = install_standins(version="1.4.0rc1")
    from tensorrt_llm import llmapi

    full = llmapi.SamplingParams

    class StableParams:
        """Takes no `prompt_ignore_length`, and tokenizes `bad` out of sight."""

        def __init__(self, **keywords):
            assert "prompt_ignore_length" not in keywords
            self.inner = full(**keywords)
            self.inner._setup(tokenizer.hf)

    generate = llmapi.LLM.generate_async
    monkeypatch.setattr(llmapi, "SamplingParams", StableParams)
    monkeypatch.setattr(
        llmapi.LLM,
        "generate_async",
        lambda llm, prompt, params, **options: generate(llm, prompt, params.inner, **options),
    )
    monkeypatch.delattr(llmapi, "TorchLlmArgs")
    monkeypatch.delattr(llmapi.LLM, "_check_health")
    job = {
        "sampling": {"presence_penalty": 0.1},
        "bad_words": (tuple(tokenizer.encode(" one two")),),
    }
    with load("pytorch") as runtime:
        assert " one two" not in asyncio.run(write(runtime, **job))
        runtime.check_health()
    assert standins.events("llm")[0]["sampler_type"] == "auto"


def test_pytorch_with_llguidance_gets_lark(install_standins, load, tokenizer, write):
    standins = install_standins(version="1.4.0rc1")
    with load("pytorch", grammar_engine="llguidance") as runtime:
        with closing(Compiler(tokenizer, runtime.grammar_engines, as_text=True)) as compiler:
            guide = compiler.compile(Guide.choice(["north", "south"]))
        assert asyncio.run(write(runtime, guide=guide)) in ("north", "south")
    assert "start" in standins.events("request")[0]["guide"]


def test_an_engine_without_chunked_context_limits_the_prompt(install_standins, load, write):
    install_standins()
    with load("python") as runtime:
        assert runtime.max_prompt_len == 64
        with pytest.raises(RequestError, match="min_tokens"):
            asyncio.run(write(runtime, "\n" * 60, sampling=SamplingParams(min_tokens=10)))


@pytest.mark.parametrize(
    "setting", [{"top_k": 1025}, {"temperature": 1e38}, {"repetition_penalty": 1e-38}]
)
def test_a_value_that_tensorrt_llm_would_bend_or_choke_on_is_refused_by_name(setting):
    job = Job([1], 1, (2,), SamplingParams(**{"temperature": 1} | setting))
    with pytest.raises(RequestError, match=next(iter(setting))):
        make_order(job, num_logits=32000)


@pytest.mark.parametrize("backend", ["python", "pytorch"])
@pytest.mark.parametrize(("fault", "cause"), [("error", "illegal memory"), ("hang", "stuck")])
def test_an_idle_engine_that_breaks_fails_its_health(
    install_standins, load, write, quick_probes, backend, fault, cause
):
    standins = install_standins()

    async def scenario(runtime):
        await write(runtime)
        standins.set_fault(fault)
        await wait_for_bad_health(runtime)

    stall_timeout_s = 0.2 if fault == "hang" else 60
    with (
        load(backend, stall_timeout_s=stall_timeout_s) as runtime,
        pytest.raises(ServerError, match=cause),
    ):
        asyncio.run(scenario(runtime))


def test_an_engine_that_fails_one_batch_stays_healthy(install_standins, load, write):
    standins = install_standins()

    async def scenario(runtime):
        standins.set_fault("error")
        with pytest.raises(ServerError, match="illegal memory"):
            await write(runtime)
        standins.set_fault(None)
        assert await write(runtime) == " one two"
        runtime.check_health()

    with load("python") as runtime:
        asyncio.run(scenario(runtime))


def test_the_silence_of_a_long_whole_reply_is_no_hang(install_standins, load, quick_probes):
    """Not even in the moment after its client has left."""
    install_standins().set_fault("hang")

    async def scenario(runtime):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(runtime.generate(Job([1], 2000, ()))), 0.2)
        runtime.check_health()

    with load("python", stall_timeout_s=0.01) as runtime:
        asyncio.run(scenario(runtime))


def test_an_executor_that_ends_fails_the_requests_in_flight(install_standins, load, write):
    standins = install_standins()
    standins.set_fault("hang")

    async def scenario(runtime):
        reply = asyncio.create_task(write(runtime))
        await asyncio.sleep(0)
        runtime._driver._executor.shutdown()
        with pytest.raises(ServerError, match="Shutdown called"):
            await reply

    with load("python") as runtime:
        asyncio.run(scenario(runtime))
        with pytest.raises(ServerError, match="has stopped"):
            runtime.check_health()


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ([], "127.0.0.1:8001"),
        (["--grpc-port=1", "--http-port", "2", "--grpc-port", "3"], "127.0.0.1:3"),
        (["--grpc-address=[::]", "--allow-grpc=1"], "[::1]:8001"),
        (["--grpc-address", "127.0.0.2"], "127.0.0.2:8001"),
        (["--grpc-address=unix:/run/grpc"], "unix:/run/grpc:8001"),
    ],
)
def test_cpp_finds_its_own_triton(flags, address):
    assert find_grpc_address(["tritonserver", "--model-repository=/models", *flags]) == address


@pytest.mark.parametrize("flag", ["--allow-grpc=false", "--grpc-use-ssl=1"])
def test_cpp_refuses_a_triton_that_it_cannot_call(flag):
    with pytest.raises(SetupError, match=flag.partition("=")[0]):
        find_grpc_address(["tritonserver", flag])
