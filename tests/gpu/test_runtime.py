"""The in-process runtimes on the stand-ins, without Triton: other releases, limits and health."""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from random import Random

import pytest

from jackstay.backends.trtllm import watchdog
from jackstay.backends.trtllm.attention import read_attention_windows
from jackstay.backends.trtllm.cpp import find_grpc_address
from jackstay.backends.trtllm.requests import make_request
from jackstay.backends.trtllm.slots import FairSlots
from jackstay.core.runtime import CacheScope, Job
from jackstay.errors import RequestError, ServerError, SetupError
from jackstay.guides import Compiler, Guide
from jackstay.types import SamplingParams
from tests.gpu.pupil import compute_logprobs


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(watchdog, "PROBE_INTERVAL_S", 0.02)


async def wait_for_bad_health(runtime):
    while True:
        runtime.check_health()
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0rc24", "1.3.0rc29", "1.4.0rc1"])
def test_pytorch_takes_a_sampler_that_honours_bad_words(
    install_standins, load, tokenizer, write, version
):
    install_standins(version=version)
    job = {"bad_words": (tuple(tokenizer.encode(" one two")),)}
    with load("pytorch") as runtime:
        assert " one two" not in asyncio.run(write(runtime, **job))


@pytest.mark.parametrize("backend", ["python", "pytorch"])
def test_an_unknown_release_is_refused_unless_it_is_vouched_for(
    install_standins, load, write, backend
):
    version = {"python": "1.1.0", "pytorch": "1.5.0rc1"}[backend]
    install_standins(version=version)
    with pytest.raises(SetupError, match=f"not {version}.*--assume-trtllm-version"):
        load(backend)
    if backend == "pytorch":
        with load(backend, assume_trtllm_version="1.4.0") as runtime:
            assert asyncio.run(write(runtime)) == " one two"


def test_pytorch_keeps_bad_words_and_runs_on_where_there_is_no_end_token(
    install_standins, load, tokenizer
):
    """The word is spelt in single characters, which is not how the tokenizer would encode it."""
    install_standins()
    prompt, plain = tokenizer.encode("Other end:"), tokenizer.encode(" one two")
    spelt = tuple(id_ for letter in " one two" for id_ in tokenizer.encode(letter))
    assert list(spelt) != plain

    async def generate(runtime):
        job = Job(prompt, 20, (), bad_words=(spelt,))
        return [id_ async for update in runtime.generate(job) for id_ in update.token_ids]

    with load("pytorch") as runtime:
        token_ids = asyncio.run(generate(runtime))
    assert (token_ids[: len(plain)], len(token_ids)) == (plain, 20)


def test_pytorch_refuses_stages_in_a_stored_deployment(install_standins, load):
    install_standins()
    with pytest.raises(SetupError, match="--pipeline-parallel cannot be used"):
        load("pytorch", pipeline_parallel=2)


@pytest.mark.parametrize("backend", ["python", "pytorch"])
def test_a_setting_or_field_that_is_added_later_is_refused_by_name(install_standins, load, backend):
    @dataclass(frozen=True)
    class LaterJob(Job):
        adapter: str | None = None

    install_standins()
    with load(backend) as runtime:
        job = LaterJob([1], 1, (), {"typical_p": 0.5}, adapter="legal")
        with pytest.raises(RequestError, match=f"{backend} backend has no `adapter`, `typical_p`"):
            asyncio.run(anext(runtime.generate(job)))


@pytest.mark.parametrize("backend", ["python", "pytorch"])
def test_the_cache_is_shared_in_whole_blocks_and_within_a_partition(
    install_standins, load, alter_engine, backend
):
    standins = install_standins()
    secret = list(range(1, 51))
    guesses = [(b"alice", secret), (b"bob", secret), (b"alice", [*secret[:45], 0, 0])]

    async def ask(runtime):
        for partition, prompt in guesses:
            job = Job(prompt, 1, (), cache=CacheScope(partition))
            assert [update async for update in runtime.generate(job)]

    engine_dir = alter_engine(plugin_config={"use_paged_context_fmha": True})
    with load(backend, engine_dir=engine_dir) as runtime:
        asyncio.run(ask(runtime))
    assert [event["cached"] for event in standins.events("finish")] == [0, 0, 32]


def test_one_request_s_many_sequences_leave_slots_to_the_next(install_standins, load, write):
    install_standins().set_fault("slow")

    async def scenario(runtime):
        job = Job([1], 2000, (), request_id=1)
        many = [asyncio.create_task(anext(runtime.generate(job))) for _ in range(128)]
        await asyncio.sleep(0)
        assert await write(runtime, request_id=2) == " one two"
        assert not any(task.done() for task in many)

    with load("python", max_batch_size=4) as runtime:
        asyncio.run(scenario(runtime))


def test_slots_are_neither_lost_nor_overbooked_as_sequences_come_and_go():
    async def scenario(random):
        slots, holders = FairSlots(8), []

        async def run(request_id):
            async with slots.hold(request_id):
                holders.append(request_id)
                try:
                    assert len(holders) <= 8
                    assert holders.count(request_id) <= 4
                    for _ in range(random.randrange(4)):
                        await asyncio.sleep(0)
                finally:
                    holders.remove(request_id)

        tasks = [asyncio.create_task(run(random.randrange(6))) for _ in range(200)]
        for task in random.sample(tasks, 100):
            await asyncio.sleep(0)
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert not any(isinstance(outcome, Exception) for outcome in outcomes)
        async with AsyncExitStack() as stack, asyncio.timeout(10):
            for request_id in range(8):
                await stack.enter_async_context(slots.hold(request_id))

    for seed in range(20):
        asyncio.run(scenario(Random(seed)))


def test_an_engine_attends_within_the_model_s_windows(install_standins, load, pupil, tmp_path):
    install_standins()
    windows = {"use_sliding_window": True, "sliding_window": 4}
    windows["layer_types"] = ["sliding_attention", "full_attention"]
    folder = shutil.copytree(pupil, tmp_path / "windowed")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | windows))
    prompt = list(range(40, 70))

    async def ask(runtime):
        with pytest.raises(RequestError, match="attention window of 4"):
            await runtime.search_beams(Job(prompt, 1, ()), 1, 1.0)
        return await anext(runtime.generate(Job(prompt, 1, (), num_top_logprobs=0)))

    with load("python", checkpoint_dir=folder) as runtime:
        (chosen,) = asyncio.run(ask(runtime)).logprobs
    windowed, full = (compute_logprobs(each, prompt)[-1].max() for each in (folder, pupil))
    assert chosen.logprob == pytest.approx(windowed, abs=1e-4)
    assert chosen.logprob != pytest.approx(full, abs=1e-3)


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, [4096]),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "gemma2", "num_hidden_layers": 2, "sliding_window": 4096}, [4096, 8192]),
        (
            {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 512},
            [512] * 5 + [8192],
        ),
        ({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}, None),
        ({"model_type": "phi3", "sliding_window": 262144}, None),
        ({"model_type": "remote code"}, None),
    ],
)
def test_each_family_s_windows_are_read(tmp_path, config, windows):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_attention_windows(tmp_path, 8192) == windows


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
        make_request(job, num_logits=32000)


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
