"""Thousands of mixed requests against a KV cache that is too small, and what is left afterwards.

A tenth of the requests are bad and a tenth are cancelled. Every guide holds its request's number,
so a reply that was masked with another's guide shows. Exits with 1 if a check fails.

    python -m benchmarks.soak
"""

import asyncio
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import cyclopts

from benchmarks.server_load import LocalServer, read_metrics, read_text, serve_model
from jackstay.client.concurrency import for_each
from jackstay.client.transports import Transport, open_transport
from jackstay.config import CpuOptions, ModelSettings
from jackstay.errors import CheckFailedError, JackstayError, RequestError, TruncatedError
from jackstay.types import MODEL_NAMES, Request

MAX_MEMORY_GROWTH = 0.03
NUM_MEMORY_SAMPLES = 20
PATIENCE_S = 300

TOPICS = ["the harbour", "a late train", "an old map", "tomorrow's weather", "a broken kettle"]
BAD_INPUTS: list[dict[str, Any]] = [
    {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(open"},
    {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"type": '},
    {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"enum": []}'},
    {"guided_decoding_guide_type": "ebnf_grammar", "guided_decoding_guide": "root ::= missing"},
    {"guided_decoding_guide_type": "structural_tag", "guided_decoding_guide": "{}"},
    {"max_tokens": 10**6},
    {"end_id": 10**6},
]
GOOD_OUTCOMES = {"valid", "refused", "cancelled", "cut by max_tokens", "failed its check"}


@dataclass
class Errand:
    number: int
    request: Request
    oracle: str | None
    """A regex for the replies that are valid. None if the request must be refused."""
    leave_after_s: float | None


def make_guide(number: int, rng: random.Random) -> tuple[str, Any, str]:
    """A guide's type and source, and a regex for what it allows."""
    tag = f"#{number}:"
    record = {
        "properties": {"id": {"const": tag}, "word": {"type": "string", "pattern": "^[a-z]{1,9}$"}},
        "required": ["id", "word"],
        "type": "object",
    }
    pair = {"type": "array", "minItems": 2, "maxItems": 2, "uniqueItems": True}
    pair["items"] = {"type": "string", "pattern": f"^{tag}[a-z]$"}
    nested = f'root ::= "{tag}" sum\nsum ::= [0-9] | "(" sum "+" [0-9] ")"'
    guides: list[tuple[str, Any, str]] = [
        ("", "", r"(?s).*"),
        ("json", "", r"\{.*\}|\[.*\]"),
        ("json_schema", record, rf'\{{"id": "{tag}", "word": "[a-z]{{1,9}}"\}}'),
        ("json_schema", pair, rf'\["{tag}([a-z])", "{tag}(?!\1)[a-z]"\]'),
        ("regex", tag + "( [a-z]{2,6}){4}", tag + "( [a-z]{2,6}){4}"),
        ("choice", [tag + " yes", tag + " no"], tag + " (yes|no)"),
        ("ebnf_grammar", nested, tag + r"\(*\d(\+\d\))*"),
        ("lark", f'start: "{tag}" WORD\nWORD: /[a-z]{{3,8}}/', tag + "[a-z]{3,8}"),
    ]
    return rng.choice(guides)


def make_errand(number: int, seed: int) -> Errand:
    rng = random.Random(f"{seed} {number}")
    kind, source, oracle = make_guide(number, rng)
    prompt = f"Note {number}. Write about {' and '.join(rng.sample(TOPICS, rng.randint(1, 3)))}."
    chat = json.dumps([{"role": "user", "content": prompt}])
    inputs: dict[str, Any] = {
        **rng.choice([{"text_input": prompt}, {"messages": chat}]),
        "guided_decoding_guide_type": kind,
        "guided_decoding_guide": source if isinstance(source, str) else json.dumps(source),
        "max_tokens": rng.randint(24, 64),
        "temperature": rng.choice([0, 0.8]),
        "stream": rng.random() < 0.5,
        "timeout_s": PATIENCE_S,
    }
    if number % 10 == 3:
        return Errand(number, Request(**inputs | rng.choice(BAD_INPUTS)), None, None)
    return Errand(number, Request(**inputs), oracle, rng.random() if number % 10 == 7 else None)


def judge(errand: Errand, text: str) -> str:
    if errand.oracle and re.fullmatch(errand.oracle, text):
        if errand.request.guided_decoding_guide_type != "json":
            return "valid"
        try:
            json.loads(text)
            return "valid"
        except ValueError:
            pass
    tag = re.search(r"#(\d+):", text)
    return "ANOTHER'S GUIDE" if tag and int(tag[1]) != errand.number else "INVALID SUCCESS"


async def run_errand(transport: Transport, errand: Errand) -> str:
    try:
        async with asyncio.timeout(errand.leave_after_s):
            return judge(errand, await read_text(transport, errand.request))
    except TimeoutError:
        return "cancelled"
    except TruncatedError:
        return "cut by max_tokens"
    except CheckFailedError:
        return "failed its check"
    except JackstayError as error:
        is_expected = errand.oracle is None and isinstance(error, RequestError)
        return "refused" if is_expected else f"UNEXPECTED {error!r}"


async def soak(
    server: LocalServer, num_requests: int, in_flight: int, seed: int
) -> tuple[Counter[str], list[float]]:
    """The outcomes, and the server's memory at even steps."""
    outcomes: Counter[str] = Counter()
    memory_mib: list[float] = []
    async with AsyncExitStack() as stack:
        transports = [
            await stack.enter_async_context(open_transport(url, model=model))
            for url in (server.grpc_url, server.http_url)
            for model in MODEL_NAMES
        ]

        async def handle(number: int) -> None:
            transport = random.Random(number).choice(transports)
            outcome = await run_errand(transport, make_errand(number, seed))
            outcomes[outcome] += 1
            if outcomes.total() % max(num_requests // NUM_MEMORY_SAMPLES, 1) == 0:
                memory_mib.append(server.read_memory_mib())
                print(f"{outcomes.total()} done, {memory_mib[-1]:.0f} MiB", file=sys.stderr)

        await for_each(range(num_requests), handle, in_flight)
    return outcomes, memory_mib


def wait_until_idle(server: LocalServer) -> dict[str, float]:
    for _ in range(30):
        time.sleep(1)
        if (metrics := read_metrics(server.metrics_url))["queue_depth"] == 0:
            break
    return metrics


def main(
    model: str = "smollm2-135m",
    requests: int = 5000,
    in_flight: int = 64,
    kv_cache_mib: int = 24,
    seed: int = 0,
) -> None:
    settings = ModelSettings(backend="cpu", cpu=CpuOptions(kv_cache_mib=kv_cache_mib))
    with serve_model(model, settings) as server:
        outcomes, memory_mib = asyncio.run(soak(server, requests, in_flight, seed))
        metrics = wait_until_idle(server)
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    # The guide cache fills during the first half.
    quarter = max(len(memory_mib) // 4, 1)
    third, last = map(
        statistics.median, (memory_mib[-2 * quarter : -quarter], memory_mib[-quarter:])
    )
    available, blocks = metrics["runtime_kv_blocks_available"], metrics["runtime_kv_blocks"]
    preemptions = metrics["runtime_preemptions"]
    checks = {
        "every request was answered as it may be": outcomes.keys() <= GOOD_OUTCOMES,
        f"{metrics['queue_depth']:.0f} sequences are left": metrics["queue_depth"] == 0,
        f"{available:.0f} of {blocks:.0f} cache blocks are free or reusable": available == blocks,
        f"the cache forced {preemptions:.0f} preemptions": preemptions > 0,
        f"memory went from {third:.0f} MiB in the third quarter to {last:.0f} in the last": (
            last <= third * (1 + MAX_MEMORY_GROWTH)
        ),
    }
    for claim, holds in checks.items():
        print("ok  " if holds else "FAIL", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    cyclopts.run(main)
