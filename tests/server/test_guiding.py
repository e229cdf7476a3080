"""Slow guides, with a compiler that takes as long as a test wants."""

import asyncio
import threading

import pytest

from jackstay.config import Limits
from jackstay.errors import DeadlineError
from jackstay.guides import Compiler
from tests.server.scripted import NEVER, guided

DIGIT = guided("regex", r"\d")


@pytest.fixture
def held(monkeypatch):
    """Grammars stay in the compiler until `held.set()`, and then come out as `DIGIT`."""
    gate, compile_guide = threading.Event(), Compiler.compile
    gate.sources = []

    def compile_slowly(compiler, guide, engine):
        if guide.kind == "ebnf_grammar":
            gate.sources.append(guide.source)
            gate.wait()
            guide = type(guide).regex(r"\d")
        return compile_guide(compiler, guide, engine)

    monkeypatch.setattr(Compiler, "compile", compile_slowly)
    yield gate
    gate.set()


def start(server, sources):
    return [asyncio.create_task(server.answer(**guided("ebnf_grammar", s))) for s in sources]


def test_no_number_of_slow_guides_holds_up_a_light_one(scripted, held):
    async def run():
        slow = start(server, map(str, range(100)))
        await asyncio.sleep(0)
        assert (await server.answer(**DIGIT)).text == "7"
        assert not any(task.done() for task in slow)
        held.set()
        assert {reply.text for reply in await asyncio.gather(*slow)} == {"7"}

    server = scripted("7")
    asyncio.run(run())


def test_requests_share_a_compilation_that_outlives_the_first_of_them(scripted, held):
    async def run():
        first, *others = start(server, ["same"] * 3)
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        held.set()
        await asyncio.gather(*others)

    server = scripted("7")
    asyncio.run(run())
    assert (held.sources, len(server.jobs)) == (["same"], 2)


def test_a_waiting_guide_is_dropped_when_its_request_leaves(scripted, held):
    async def run():
        *staying, leaving = start(server, [*map(str, range(50)), "unwanted"])
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        held.set()
        await asyncio.gather(*staying)

    server = scripted("7")
    asyncio.run(run())
    assert "unwanted" not in held.sources


@pytest.mark.parametrize("inputs", [{}, {"timeout_s": 1000}, guided("ebnf_grammar", "slow")])
def test_the_servers_deadline_holds_for_compiling_and_generating(scripted, held, inputs):
    server = scripted(NEVER, limits=Limits(request_timeout_s=0.02))
    with pytest.raises(DeadlineError, match=r"0\.02 s"):
        server.ask(**inputs)
    assert (server.metrics.queue_depth, server.runtime.num_running) == (0, 0)
