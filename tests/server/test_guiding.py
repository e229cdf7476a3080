"""Slow guides and slow checks, which take as long as a test wants."""

import asyncio
import itertools
import threading
import time

import pytest

from jackstay.config import Limits
from jackstay.errors import CheckFailedError, DeadlineError
from jackstay.guides import Compiler, Guide
from jackstay.guides.limits import SliceOverError, TimeSlice, check_time
from jackstay.guides.scheduler import LEVELS
from tests.server.scripted import NEVER, guided

DIGIT = guided("regex", r"\d")
BACKTRACKING = r"([\w.]{1,30} ?){1,50}\."


@pytest.fixture
def held(monkeypatch):
    """Grammars stay at the last level until `held.set()`, and then come out as `DIGIT`."""
    gate, make_task = threading.Event(), Compiler.make_compile_task
    gate.started, gate.stopped = [], []

    def make_slow_task(compiler, wanted):
        guide = wanted.guide

        def task(level):
            if level != LEVELS[-1]:
                raise SliceOverError
            gate.started.append(guide.source)
            try:
                while not gate.wait(0.005):
                    check_time()
            finally:
                gate.stopped.append(guide.source)
            return compiler.compile(Guide.regex(r"\d"))

        return task if guide.kind == "ebnf_grammar" else make_task(compiler, wanted)

    monkeypatch.setattr(Compiler, "make_compile_task", make_slow_task)
    yield gate
    gate.set()


def start(server, sources):
    return [asyncio.create_task(server.answer(**guided("ebnf_grammar", s))) for s in sources]


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_no_number_of_slow_guides_holds_up_a_quick_one(scripted, held):
    async def run():
        slow = start(server, map(str, range(100)))
        await wait_until(lambda: held.started)
        assert (await server.answer(**DIGIT)).text == "7"
        assert not any(task.done() for task in slow)
        held.set()
        assert {reply.text for reply in await asyncio.gather(*slow)} == {"7"}

    server = scripted("7")
    asyncio.run(run())


def test_requests_share_a_compilation_that_outlives_the_first_of_them(scripted, held):
    async def run():
        first, *others = start(server, ["same"] * 3)
        await wait_until(lambda: held.started)
        first.cancel()
        await asyncio.wait([first])
        held.set()
        await asyncio.gather(*others)

    server = scripted("7")
    asyncio.run(run())
    assert (held.started, len(server.jobs)) == (["same"], 2)


def test_work_stops_or_never_starts_when_its_request_leaves(scripted, held):
    async def run():
        running = start(server, ["first", "second"])
        await wait_until(lambda: len(held.started) == 2)
        (waiting,) = start(server, ["unwanted"])
        await asyncio.sleep(0.02)
        for task in (waiting, *running):
            task.cancel()
            await asyncio.wait([task])
        await wait_until(lambda: len(held.stopped) == 2)

    server = scripted("7")
    asyncio.run(run())
    assert "unwanted" not in held.started


@pytest.mark.parametrize("inputs", [{}, {"timeout_s": 1000}, guided("ebnf_grammar", "slow")])
def test_the_servers_deadline_holds_for_compiling_and_generating(scripted, held, inputs):
    server = scripted(NEVER, limits=Limits(request_timeout_s=0.02))
    with pytest.raises(DeadlineError, match=r"0\.02 s"):
        server.ask(**inputs)
    assert (server.metrics.queue_depth, server.runtime.num_running) == (0, 0)


def test_a_request_with_endless_stop_word_hits_gets_one_turn_like_any_other(scripted, monkeypatch):
    checks, check = [], Compiler.check

    def check_off_the_loop(compiler, compiled, text, level):
        if level not in LEVELS:
            raise SliceOverError
        time.sleep(0.001)
        checks.append(compiled.guide.source)
        check(compiler, compiled, text, level)

    async def run():
        stops = {"stop_words": ["a", "aa", "aaa", "aaaa"], "num_return_sequences": 128}
        hog = asyncio.create_task(server.answer(**guided("regex", "a{16000}"), **stops))
        await wait_until(lambda: checks)
        await server.answer(**guided("regex", "a+"))
        assert not hog.done()
        hog.cancel()
        await asyncio.wait([hog])

    monkeypatch.setattr(Compiler, "check", check_off_the_loop)
    server = scripted("a" * 100, tokens_per_update=100)
    asyncio.run(run())
    # In order of arrival, one check of each of the 128 sequences would have come first.
    assert checks.index("a+") < 100


def test_a_check_that_never_ends_leaves_the_loop_free_and_stops_at_the_deadline(scripted):
    async def run():
        slow = server.answer(**guided("regex", BACKTRACKING), timeout_s=0.5)
        slow = asyncio.create_task(slow)
        await wait_until(lambda: server.jobs)
        assert (await server.answer(**DIGIT)).text == "7"
        assert not slow.done()
        with pytest.raises(DeadlineError):
            await slow

    server = scripted("abcdefghijklmnopqrstuvwxyz " * 4 + ". and", "7", tokens_per_update=100)
    asyncio.run(run())


@pytest.mark.parametrize(
    ("guide", "good", "bad"),
    [
        (Guide.json_schema({"not": {"type": "string", "pattern": r"(a+)+\1b"}}), '"aa"', '"aab"'),
        (Guide.json_schema({"anyOf": [{"type": "null"}, {"minimum": 3}]}), "5", "2"),
        (Guide.ebnf('root ::= root root | "x"'), "x" * 30, "x" * 30 + "y"),
        (Guide.lark('start: "x"+'), "x" * 100, "x" * 100 + "y"),
    ],
)
def test_an_interrupted_check_gives_no_verdict(guide, good, bad):
    for text, seconds in itertools.product((good, bad), [0, *(1e-6 * 1.5**n for n in range(25))]):
        try:
            with TimeSlice(seconds):
                assert guide.matches(text) == (text == good)
        except SliceOverError:
            continue
        assert seconds


def test_a_check_in_the_worker_gives_the_same_verdicts(scripted, monkeypatch):
    def check_in_the_worker(compiler, compiled, text, level):
        if not level.uses_worker:
            raise SliceOverError
        check(compiler, compiled, text, level)

    check = Compiler.check
    monkeypatch.setattr(Compiler, "check", check_in_the_worker)
    server = scripted("7", "x")
    assert server.ask(**DIGIT).text == "7"
    with pytest.raises(CheckFailedError, match="does not match"):
        server.ask(**DIGIT)
