import asyncio
import json
from contextlib import aclosing, closing
from dataclasses import replace

import pytest

from jackstay.backends.openvino.architecture import Architecture
from jackstay.backends.openvino.stored_engine import export_engine
from jackstay.core.runtime import Job
from jackstay.errors import RequestError, ServerError, SetupError
from jackstay.guides import Compiler, Guide
from jackstay.models.tokenizer import Tokenizer
from tests.cpu.harness import collect, make_runner, open_runtime, run_alone
from tests.tiny_models import make_tiny_llama, make_tiny_qwen

RECORD = Guide.json_schema(
    {
        "type": "object",
        "properties": {
            "weather": {"enum": ["very hot", "still cold", "天気"]},
            "name": {"type": "string", "maxLength": 6},
            "ok": {"type": "boolean"},
        },
        "required": ["weather", "name", "ok"],
    }
)


class Model:
    def __init__(self, folder, make):
        self.tokenizer = Tokenizer(make(folder / "checkpoint"))
        export_engine(folder / "checkpoint", folder / "engine", "int8")
        self.runner = make_runner(folder / "engine")
        self.compiler = Compiler(self.tokenizer)

    def job(self, guide, engine="auto", max_tokens=200, bad_words=(), **sampling):
        compiled = self.compiler.compile(guide, engine)
        prompt = self.tokenizer.encode("Hello there")
        ends = self.tokenizer.end_token_ids
        return Job(prompt, max_tokens, ends, sampling, compiled, bad_words=bad_words)

    def text(self, update):
        return b"".join(self.tokenizer.token_bytes[token] for token in update.token_ids).decode()


@pytest.fixture(scope="module", params=[make_tiny_llama, make_tiny_qwen])
def model(request, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("model"), request.param)
    with closing(model.compiler):
        yield model


@pytest.mark.parametrize("engine", ["llguidance", "xgrammar"])
@pytest.mark.parametrize("jump_forward", [True, False])
def test_guided_replies_fit_and_drafts_do_not_change_them(model, engine, jump_forward):
    jobs = [model.job(RECORD, engine, temperature=1.5, seed=seed) for seed in range(10)]
    with open_runtime(model.runner, jump_forward=jump_forward, drafts=False) as runtime:
        plain = run_alone(runtime, jobs)
    with open_runtime(model.runner, jump_forward=jump_forward) as runtime:
        drafted = run_alone(runtime, jobs)

    assert drafted == plain
    for update in plain:
        assert update.finish_reason == "stop"
        assert RECORD.matches(model.text(update))
        assert (update.num_forced_tokens > 0) == jump_forward
    assert len({model.text(update) for update in plain}) > 5


def test_forced_tokens_count_towards_max_tokens(model):
    job = model.job(Guide.choice(["It is a fine day"]))
    with open_runtime(model.runner) as runtime:
        [whole] = run_alone(runtime, [job])
        length = len(whole.token_ids)
        exact, cut = run_alone(runtime, [replace(job, max_tokens=n) for n in (length, length - 1)])
    assert (model.text(exact), exact.finish_reason) == ("It is a fine day", "stop")
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:-1], "length")


def test_a_job_that_cannot_go_on_fails_alone(model):
    spellings = tuple(
        (id_,) for id_, text in enumerate(model.tokenizer.token_bytes) if b"z" in text
    )
    jobs = [model.job(Guide.regex("[ab]z"), bad_words=spellings), model.job(RECORD)]

    async def run(runtime):
        replies = (collect(runtime, job) for job in jobs)
        return await asyncio.gather(*replies, return_exceptions=True)

    with open_runtime(model.runner) as runtime:
        failure, success = asyncio.run(run(runtime))
    assert isinstance(failure, RequestError)
    assert RECORD.matches(model.text(success))


def test_leaving_a_stream_frees_its_blocks(model):
    async def run(runtime):
        async with aclosing(runtime.generate(Job([5] * 100, 1900, (), stream=True))) as updates:
            await anext(updates)
            during = runtime.read_stats()
        await collect(runtime, Job([5], 1, ()))
        return during, runtime.read_stats()

    with open_runtime(model.runner) as runtime:
        during, after = asyncio.run(run(runtime))
    assert during["kv_blocks_available"] < after["kv_blocks_available"] == after["kv_blocks"]


def test_an_event_loop_that_closes_mid_stream_loses_only_its_own_job(model):
    async def start(updates):
        await anext(updates)

    with open_runtime(model.runner) as runtime:
        abandoned = runtime.generate(Job([5], 2000, (), stream=True))
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(start(abandoned))
        [update] = run_alone(runtime, [Job([6], 8, ())])
        stats = runtime.read_stats()
    assert len(update.token_ids) == 8
    assert stats["kv_blocks_available"] == stats["kv_blocks"]


def test_closing_the_runtime_fails_its_jobs(model):
    async def run(runtime):
        async for _ in runtime.generate(Job([5], 2000, (), stream=True)):
            runtime.close()

    with open_runtime(model.runner) as runtime, pytest.raises(ServerError, match="closed"):
        asyncio.run(run(runtime))


def test_logit_bias_for_a_token_that_the_model_lacks_is_refused(model):
    with open_runtime(model.runner) as runtime, pytest.raises(RequestError, match="logit_bias"):
        run_alone(runtime, [Job([5], 1, (), {"logit_bias": {runtime.num_logits: 1}})])


def test_a_crash_fails_the_jobs_and_the_health_check(model):
    with open_runtime(model.runner) as runtime:
        with pytest.raises(ServerError):
            run_alone(runtime, [Job([10**6], 1, ())])
        with pytest.raises(ServerError):
            runtime.check_health()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(checkpoint_dir, change, named):
    config = json.loads((checkpoint_dir / "config.json").read_text())
    with pytest.raises(SetupError, match=named):
        Architecture.from_config(config | change)
