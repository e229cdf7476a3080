"""Time and memory at ten times the usual size: long prompts, many at once, many in a row.

python -m benchmarks.scaling
"""

import asyncio
import random
import time

import cyclopts
import psutil

from jackstay import AsyncClient, Guide
from jackstay.config import ModelSettings
from jackstay.launch.options import ServerOptions
from jackstay.launch.serve import serving

WORDS = ["boat", "rope", "wind", "tide", "sail", "deck", "crew", "port", "wave", "fish"]
_rng = random.Random(0)


def make_prompt(num_words: int) -> str:
    """A token a word, and no prefix in common with any other prompt."""
    return " ".join(_rng.choices(WORDS, k=num_words))


async def time_long_prompts(client: AsyncClient) -> None:
    for num_words in (400, 4000):
        prompt = make_prompt(num_words)
        started = time.perf_counter()
        reply = await client.reply(prompt, raw=True, max_tokens=1)
        prefilled = time.perf_counter()
        await client.reply(prompt, raw=True, max_tokens=50, min_tokens=50, temperature=2, seed=0)
        prefill_ms = 1000 * (prefilled - started) / reply.num_input_tokens
        decode_ms = 1000 * (time.perf_counter() - prefilled) / 50
        print(
            f"A prompt of {reply.num_input_tokens} tokens: {prefill_ms:.2f} ms a prompt token, "
            f"{decode_ms:.1f} ms a reply token"
        )


async def measure_rate(client: AsyncClient, num_requests: int, concurrency: int) -> float:
    slots = asyncio.Semaphore(concurrency)

    async def ask() -> None:
        amount = {"type": "integer", "minimum": 0, "maximum": _rng.randrange(10, 10**6)}
        fields = {"word": {"enum": WORDS}, "amount": amount}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        async with slots:
            await client.generate(make_prompt(30), Guide.json_schema(schema))

    started = time.perf_counter()
    await asyncio.gather(*(ask() for _ in range(num_requests)))
    return num_requests / (time.perf_counter() - started)


def read_resident_mib() -> float:
    """This process is the server's supervisor, and also its client."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_info().rss for process in processes) / 2**20


async def run(url: str, kv_cache_mib: int) -> None:
    async with AsyncClient(url) as client:
        await asyncio.sleep(10)  # The server warms itself up while it is idle.
        await time_long_prompts(client)
        for concurrency in (16, 160):
            rate = await measure_rate(client, 320, concurrency)
            print(f"{concurrency} at once: {rate:.1f} replies a second")
        for num_sent in range(500, 2001, 500):
            await measure_rate(client, 500, 16)
            beside_mib = read_resident_mib() - kv_cache_mib
            print(f"After {num_sent} more: {beside_mib:.0f} MiB resident beside the KV cache")


def main(model: str = "smollm2-135m") -> None:
    settings = ModelSettings(backend="cpu")
    options = ServerOptions(http_port=0, grpc_port=0, metrics_port=0, openai_port=0)
    with serving(model, settings, options) as server:
        url = server.plan.url("http", server.plan.options.openai_port) + "/v1"
        asyncio.run(run(url, settings.cpu.kv_cache_mib))


if __name__ == "__main__":
    cyclopts.run(main)
