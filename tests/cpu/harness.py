"""The engine on real runners, without Triton around it."""

import asyncio
import threading
from contextlib import closing
from dataclasses import replace

from jackstay.backends.openvino.runner import OpenVinoRunner
from jackstay.backends.transformers.runner import load_runner
from jackstay.config import CpuOptions, Deployment
from jackstay.engine.runtime import EngineRuntime


def make_runner(engine_dir):
    return OpenVinoRunner(engine_dir, CpuOptions(kv_cache_mib=64))


def make_transformers_runner(checkpoint_dir, **fields):
    return load_runner(_make_deployment(checkpoint_dir, kv_cache_mib=64, device="cpu", **fields))


def open_runtime(runner, prefix_cache=True, **options):
    return closing(EngineRuntime(runner, _make_deployment("unused", prefix_cache, **options)))


def _make_deployment(checkpoint_dir, prefix_cache=True, dtype="auto", **options):
    return Deployment(
        model="test",
        backend="cpu",
        checkpoint_dir=checkpoint_dir,
        dtype=dtype,
        max_seq_len=2048,
        prefix_cache=prefix_cache,
        cpu=CpuOptions(**options),
    )


async def collect(runtime, job):
    updates = [update async for update in runtime.generate(job)]
    return replace(
        updates[-1],
        token_ids=[token for update in updates for token in update.token_ids],
        logprobs=[logprob for update in updates for logprob in update.logprobs],
        prompt_logprobs=updates[0].prompt_logprobs,
        first_token_time=None,
    )


def run_together(runtime, jobs):
    async def run():
        # The decode thread waits until all have arrived, however busy the machine is.
        have_arrived = threading.Event()
        runtime._commands.put(have_arrived.wait)
        replies = asyncio.gather(*(collect(runtime, job) for job in jobs))
        await asyncio.sleep(0)
        have_arrived.set()
        return await replies

    return asyncio.run(run())


def run_alone(runtime, jobs):
    async def run():
        return [await collect(runtime, job) for job in jobs]

    return asyncio.run(run())
