"""How well-formed requests fare beside hostile and huge ones, on a server of our own.

First, tiny requests are timed beside each of `hostile_requests`. Then calm periods take turns with
periods in which huge, deep and exploding guides arrive. Every hostile guide is new, and so is every
second well-formed one. Exits with 1 if a well-formed request fails, a tiny one takes over 2 s, or
the rate halves.

    python -m benchmarks.hostile_guides
"""

import asyncio
import itertools
import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cyclopts

from benchmarks.hostile_requests import ABANDONED, COSTLY_CHECKS, COSTLY_STEPS, TINY
from benchmarks.server_load import LocalServer, read_text, serve_model
from jackstay.backends.prepare import ModelSettings
from jackstay.client.transports import Transport, open_transport
from jackstay.errors import JackstayError, UnavailableError
from jackstay.types import Request

MIN_RATIO = 0.5
MAX_WAIT_S = 2.0
SALT = "SALT"
"""Stands for a number that makes each guide new to the server's cache."""


def make_hostile_guides() -> dict[str, tuple[str, str]]:
    """By name, a guide's type and source."""
    keys = [f"key{index}" for index in range(20_000)]
    codes = [f"{index * 7919:x}" for index in range(150_000)]
    doubling: dict[str, Any] = {"d40": {"const": SALT}}
    for level in range(40):
        child = {"$ref": f"#/$defs/d{level + 1}"}
        doubling[f"d{level}"] = {"properties": {"a": child, "b": child}, "required": ["a", "b"]}
        doubling[f"d{level}"]["type"] = "object"
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]
    schemas = {
        "huge enum": {"enum": [SALT, *codes]},
        "huge object": {"properties": {key: {"type": "string"} for key in (SALT, *keys)}},
        "past the size limit": {"description": SALT + "x" * 5 * 2**20},
        "doubling references": {"$ref": "#/$defs/d0", "$defs": doubling},
        "product of anyOf": {"title": SALT, "type": "object", "allOf": either},
        "vast array": {"type": "array", "items": {"const": SALT}, "minItems": 10**9},
    }
    doubling_rules = "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(40))
    return {name: ("json_schema", json.dumps(schema)) for name, schema in schemas.items()} | {
        "deep schema": ("json_schema", '{"items": ' * 5000 + f'{{"title": "{SALT}"}}' + "}" * 5000),
        "huge choice": ("choice", json.dumps([SALT, *codes])),
        "deep regex": ("regex", "(" * 5000 + SALT + ")" * 5000),
        "nested repeats": ("regex", f"(((a|b){{1,500}}c?){{1,500}}){{1,500}}({SALT})?"),
        "exploding automaton": ("regex", f"(.*a.{{40}}|.*e.{{40}})+{SALT}"),
        "backtracking": ("regex", f"([a-z]+)+(?<!{SALT})(?<=[0-9])"),
        "doubling grammar": ("ebnf_grammar", f'root ::= r0\n{doubling_rules}r40 ::= "{SALT}" | ""'),
        "ambiguous grammar": ("ebnf_grammar", f'root ::= root root root | [ -~] | "{SALT}" | ""'),
        "exploding lark": ("lark", f'start: A+ "{SALT}"\nA: /(.{{1,900}}x){{1,900}}/'),
    }


def well_formed_requests() -> Iterator[Request]:
    for number in itertools.count():
        key = f"mood{number}" if number % 2 else "mood"
        properties = {key: {"enum": ["glad", "sad"]}, "stars": {"enum": [1, 2, 3, 4, 5]}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        yield Request(
            text_input=f"Review {number}: the kettle came early and works well. As JSON:",
            guided_decoding_guide_type="json_schema",
            guided_decoding_guide=json.dumps(schema),
            max_tokens=48,
        )


def hostile_requests(guides: dict[str, tuple[str, str]]) -> Iterator[tuple[str, Request]]:
    for number, (name, (kind, source)) in enumerate(itertools.cycle(guides.items())):
        guide = {
            "guided_decoding_guide_type": kind,
            "guided_decoding_guide": source.replace(SALT, f"s{number}"),
        }
        yield name, Request.model_validate({"text_input": "Go:", "max_tokens": 16, **guide})


class Experiment:
    def __init__(self, transport: Transport, hostile_transport: Transport) -> None:
        self.failures: list[str] = []
        self.hostile_outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._transport = transport
        self._hostile_transport = hostile_transport
        self._well_formed = well_formed_requests()
        self._hostile = hostile_requests(make_hostile_guides())

    async def measure_rate(self, in_flight: int, seconds: float) -> float:
        start = time.monotonic()
        senders = (self._send_well_formed(start + seconds) for _ in range(in_flight))
        return sum(await asyncio.gather(*senders)) / (time.monotonic() - start)

    async def measure_hostile_rate(
        self, in_flight: int, seconds: float, per_second: float
    ) -> float:
        """Returns once every hostile request has its answer, so that the next period is calm."""
        async with asyncio.TaskGroup() as tasks:
            rate = tasks.create_task(self.measure_rate(in_flight, seconds))
            while not rate.done():
                tasks.create_task(self._send_hostile(*next(self._hostile)))
                await asyncio.wait([rate], timeout=1 / per_second)
        return rate.result()

    async def _send_well_formed(self, end_time: float) -> int:
        num_replies = 0
        while time.monotonic() < end_time:
            try:
                await read_text(self._transport, next(self._well_formed))
                num_replies += 1
            except JackstayError as error:
                self.failures.append(repr(error))
        return num_replies

    async def _send_hostile(self, name: str, request: Request) -> None:
        try:
            await read_text(self._hostile_transport, request)
            self.hostile_outcomes[name]["valid"] += 1
        except JackstayError as error:
            self.hostile_outcomes[name][error.code] += 1


async def time_tiny_requests(transport: Transport, seconds: float) -> float:
    """The longest that one takes, of those sent one after another for so long."""
    longest_s, end_time = 0.0, time.monotonic() + seconds
    while (start := time.monotonic()) < end_time:
        await read_text(transport, TINY)
        longest_s = max(longest_s, time.monotonic() - start)
        await asyncio.sleep(0.1)
    return longest_s


async def leave(calls: list[asyncio.Task[str]]) -> list[str]:
    """How far each call had got."""
    for call in calls:
        call.cancel()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [
        "answered" if isinstance(outcome, str) else getattr(outcome, "code", "still running")
        for outcome in outcomes
    ]


async def compare_waits(server: LocalServer, seconds: float) -> bool:
    waits: list[float] = []

    def report(name: str, wait_s: float, outcome: str = "") -> None:
        waits.append(wait_s)
        print(f"{name:28}{wait_s:6.2f} s  {outcome}", flush=True)

    print(f"The slowest tiny request, target {MAX_WAIT_S:g} s")
    async with open_transport(server.grpc_url) as tiny, open_transport(server.http_url) as hostile:
        await read_text(tiny, TINY)
        report("alone", await time_tiny_requests(tiny, 1))
        for name, request in (COSTLY_CHECKS | COSTLY_STEPS).items():
            call = asyncio.create_task(read_text(hostile, request))
            report(name, await time_tiny_requests(tiny, seconds), *await leave([call]))
        calls = [asyncio.create_task(read_text(hostile, ABANDONED)) for _ in range(8)]
        await asyncio.sleep(0.5)
        await leave(calls)
        report("8 callers that left", await wait_for_room(tiny))
    return max(waits) <= MAX_WAIT_S


async def wait_for_room(transport: Transport) -> float:
    """The time until a tiny request is answered, as a full queue refuses it at first."""
    start = time.monotonic()
    while time.monotonic() - start < 10 * MAX_WAIT_S:
        with suppress(UnavailableError):
            await read_text(transport, TINY)
            break
        await asyncio.sleep(0.02)
    return time.monotonic() - start


async def compare_rates(
    url: str, in_flight: int, rounds: int, seconds: float, per_second: float
) -> bool:
    async with open_transport(url) as transport, open_transport(url) as hostile_transport:
        experiment = Experiment(transport, hostile_transport)
        await experiment.measure_rate(in_flight, seconds / 4)
        calm = hostile = 0.0
        for _ in range(rounds):
            calm += await experiment.measure_rate(in_flight, seconds) / rounds
            hostile += (
                await experiment.measure_hostile_rate(in_flight, seconds, per_second) / rounds
            )
    for name, outcomes in sorted(experiment.hostile_outcomes.items()):
        print(f"{name:22}", ", ".join(f"{count} {code}" for code, count in outcomes.items()))
    print(f"Well-formed replies a second: {calm:.1f} calm, {hostile:.1f} among hostile guides")
    print(f"Ratio {hostile / calm:.2f}, target {MIN_RATIO}")
    print(f"Well-formed requests that failed: {len(experiment.failures)}", *experiment.failures[:3])
    return hostile / calm >= MIN_RATIO and not experiment.failures


def main(
    model: str = "smollm2-135m",
    in_flight: int = 4,
    rounds: int = 2,
    seconds: float = 20,
    hostile_per_second: float = 3,
) -> None:
    with serve_model(model, ModelSettings(backend="cpu")) as server:
        is_met = asyncio.run(compare_waits(server, seconds))
        is_met &= asyncio.run(
            compare_rates(server.grpc_url, in_flight, rounds, seconds, hostile_per_second)
        )
    sys.exit(not is_met)


if __name__ == "__main__":
    cyclopts.run(main)
