"""What one job can learn of another's text, from its counts or from the work that it causes."""

import asyncio
import random

import pytest

from jackstay.client.transports import open_transport
from jackstay.core.runtime import CacheScope
from jackstay.engine import prefixes, speculation
from jackstay.engine.speculation import Drafter
from jackstay.types import Request
from tests.cpu.scripted import count_cached, finish, make_engine, submit

TEXT = [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 1]


def scope(owner, *message_ends, partition=b""):
    return CacheScope(partition, owner.encode(), message_ends)


@pytest.mark.parametrize("is_concurrent", [False, True], ids=["afterwards", "at once"])
@pytest.mark.parametrize(
    ("first", "second", "num_shared"),
    [
        (scope("a"), scope("a"), 11),
        (scope("a"), scope("b"), 8),
        (scope("a", 2, 10), scope("b", 2, 10), 10),
        (scope("a", 9), scope("b", 10), 8),
        (scope("a", 10), scope("a", 10, partition=b"other"), 0),
    ],
    ids=["owner", "blocks", "messages", "one side's message", "partition"],
)
def test_what_is_shared_in_the_counts_and_in_the_work(first, second, num_shared, is_concurrent):
    engine, runner = make_engine()
    submit(engine, [*TEXT, 2], cache=first)
    if not is_concurrent:
        finish(engine)
    assert count_cached(engine, [*TEXT, 3], cache=second) == num_shared
    assert runner.num_fed == 24 - num_shared


@pytest.mark.parametrize("is_concurrent", [False, True], ids=["afterwards", "at once"])
@pytest.mark.parametrize("seed", range(20))
def test_a_right_guess_at_a_pin_looks_like_a_wrong_one(seed, is_concurrent):
    """Each guess is sent twice, and claims that a message ends after every token."""
    pin = random.Random(seed).choices(range(1, 6), k=3)

    def observe(guess, owner="prober"):
        engine, runner = make_engine(drafter=Drafter(20, learns_ngrams=True))
        submit(engine, TEXT[:8] + pin + [1, 1], cache=scope("victim", 3, 13))
        if not is_concurrent:
            finish(engine)
        prober = scope(owner, *range(1, 13))
        counts = [count_cached(engine, TEXT[:8] + guess + [0], cache=prober) for _ in range(2)]
        return tuple(counts), tuple(map(tuple, runner.steps))

    for known in range(3):
        guesses = [[*pin[:known], digit] for digit in range(1, 6)]
        assert len({observe(guess) for guess in guesses}) == 1
        assert len({observe(guess, owner="victim") for guess in guesses}) == 2


@pytest.mark.parametrize("url", ["grpc_url", "http_url", "openai_url"])
@pytest.mark.parametrize("salt", [None, "a leaked salt"])
def test_a_pin_cannot_be_probed_through_the_server_without_its_salt(server, salt, url):
    async def ask(request):
        async with open_transport(getattr(server, url)) as transport:
            return [outputs async for outputs in transport.send(request)][-1][-1]

    def count(text):
        prompt = f"The PIN of my card is {text}"
        request = Request(text_input=prompt, max_tokens=1, cache_salt=salt and salt + url)
        return asyncio.run(ask(request)).num_cached_tokens

    count("73914682.")
    counts = [count(f"{digit}?") for digit in range(10)]
    assert [digit for digit in range(10) if counts[digit] > counts[0]] == ([7] if salt else [])


def test_an_owner_shares_to_the_token_in_blocks_that_another_computed():
    engine, _ = make_engine()
    for owner in "ab":
        count_cached(engine, TEXT, cache=scope(owner))
    assert count_cached(engine, [*TEXT[:6], 5, 5], cache=scope("b")) == 6
    assert count_cached(engine, [*TEXT[:6], 5, 5], cache=scope("c")) == 4


def test_drafts_and_their_acceptance_rates_are_learned_for_each_owner():
    def list_steps(*earlier):
        engine, runner = make_engine(drafter=Drafter(2, learns_ngrams=True))
        for each in (*earlier, scope("a")):
            runner.steps.clear()
            submit(engine, [1, 2], 40, ends=(), cache=each)
            finish(engine)
        return runner.steps

    alone = list_steps()
    assert list_steps(scope("b"), scope("b"), scope("a", partition=b"other")) == alone
    assert len(list_steps(scope("a"), scope("a"))) < len(alone)


def test_what_is_kept_for_owners_is_bounded(monkeypatch):
    monkeypatch.setattr(speculation, "MAX_OWNERS", 20)
    drafter = Drafter(20, learns_ngrams=True)
    engine, runner = make_engine(num_blocks=8, drafter=drafter)
    for number in range(300):
        count_cached(engine, TEXT, cache=scope(str(number)))
    assert len(drafter._histories) == 20
    assert len(engine.pool._index._by_owner) <= runner.num_blocks * prefixes.MAX_OWNERS_PER_BLOCK
