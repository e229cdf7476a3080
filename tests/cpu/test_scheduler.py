import itertools
import random
from unittest.mock import Mock

import pytest

from jackstay.core.runtime import CacheScope
from jackstay.engine.speculation import Drafter
from jackstay.errors import ServerError
from tests.cpu.scripted import count_cached, expected_reply, finish, make_engine, next_token, submit


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_arrivals_and_cancellations_gives_each_job_its_own_reply(seed):
    rng = random.Random(seed)
    engine, runner = make_engine(
        num_blocks=rng.choice([12, 13, 20, 200]),
        max_sequences=rng.choice([1, 3, 16]),
        max_tokens=rng.choice([1, 5, 64]),
        prefix_cache=rng.random() < 0.8,
        drafter=Drafter(20, learns_ngrams=True) if rng.random() < 0.6 else None,
    )
    stems = [rng.choices(range(1, 6), k=24) for _ in range(3)]
    num_requests = rng.choice([1, 4, 1000])
    wanted, updates = [], {}
    for _ in range(30):
        prompt = rng.choice(stems)[: rng.randint(1, 24)] + [3] * rng.randint(0, 4)
        ends = tuple(sorted(rng.sample(range(1, len(prompt) + 1), len(prompt) // 3)))
        fields = {
            "request_id": rng.randrange(num_requests),
            "cache": CacheScope(rng.choice([b"", b"", b"p"]), rng.choice([b"a", b"b"]), ends),
            "score_from": rng.choice([None, None, rng.randint(1, len(prompt))]),
        }
        max_tokens = rng.choice([0, 9]) if fields["score_from"] else rng.randint(1, 20)
        wanted.append(submit(engine, prompt, max_tokens, **fields))
        if rng.random() < 0.2:
            engine.remove(wanted.pop(rng.randrange(len(wanted))))
        for _ in range(rng.randint(0, 3)):
            updates.update(engine.step())
    updates.update(finish(engine))

    assert [updates[each].token_ids for each in wanted] == [
        expected_reply(each.job) for each in wanted
    ]
    for each in wanted:
        prompt = each.job.prompt
        positions = range(each.job.score_from or len(prompt), len(prompt))
        is_likeliest = [score.logprob > -1.5 for score in updates[each].prompt_logprobs]
        assert is_likeliest == [next_token(prompt[:at]) == prompt[at] for at in positions]
    assert engine.pool.num_available == runner.num_blocks


def test_a_long_prompt_is_fed_in_chunks_beside_running_replies():
    engine, runner = make_engine(max_tokens=8)
    submit(engine, [1, 2], max_tokens=4)
    engine.step()
    submit(engine, [3] * 20)
    finish(engine)
    assert [sorted(step) for step in runner.steps] == [[2], [1, 7], [1, 7], [1, 6]]


def test_a_prefix_is_shared_to_the_token():
    engine, _ = make_engine()
    assert count_cached(engine, [1, 2, 3, 4, 5, 1, 2, 3, 4, 5]) == 0
    assert count_cached(engine, [1, 2, 3, 4, 5, 1, 2, 5, 5]) == 7
    assert count_cached(engine, [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 5]) == 10
    assert count_cached(engine, [1, 2, 3, 4]) == 3


def test_without_the_prefix_cache_nothing_is_shared():
    engine, _ = make_engine(prefix_cache=False)
    assert [count_cached(engine, [1] * 12) for _ in range(2)] == [0, 0]


def test_jobs_that_arrive_together_compute_their_prefix_once():
    engine, runner = make_engine(max_tokens=32)
    for last in range(1, 6):
        submit(engine, [1, 2, 3] * 14 + [last])
    finish(engine)
    assert runner.num_fed == 42 + 5


@pytest.mark.parametrize("length", [3, 43])
def test_options_are_scored_after_one_pass_over_their_prompt(length):
    engine, runner = make_engine(num_blocks=200, max_sequences=64, max_tokens=256)
    for option in itertools.product(range(1, 6), repeat=2):
        submit(engine, [1] * length + list(option), 0, score_from=length, request_id=0)
    finish(engine)
    assert runner.steps == [[length + 1], [2] * 24]


def test_the_least_recently_used_prefix_goes_first():
    engine, _ = make_engine(num_blocks=6)
    for token in (1, 2, 1, 3, 4):
        count_cached(engine, [token] * 8)
        if token == 3:
            count_cached(engine, [1] * 8)
    assert count_cached(engine, [1] * 8) == 7
    assert count_cached(engine, [2] * 8) == 0


def test_a_full_cache_preempts_the_youngest_job():
    engine, _ = make_engine(num_blocks=4)
    old, young = submit(engine, [1] * 8, 4), submit(engine, [2] * 8, 4)
    updates = finish(engine)
    assert engine.admission.num_preemptions == 1
    assert list(updates) == [old, young]
    assert updates[young].token_ids == expected_reply(young.job)


def test_a_panic_in_one_grammar_fails_only_its_job():
    class Panic(BaseException):
        pass

    engine, _ = make_engine()
    guide = Mock(**{"new_matcher.side_effect": Panic})
    doomed = submit(engine, [1], 4, guide=guide)
    other = submit(engine, [2], 4)
    updates = finish(engine)
    assert isinstance(updates[doomed], ServerError)
    assert updates[other].token_ids == expected_reply(other.job)


def test_drafts_save_steps_and_are_dropped_when_they_do_not_pay():
    def count_steps_and_rows(drafter):
        engine, runner = make_engine(drafter=drafter)
        for first in range(1, 6):
            submit(engine, [first, 1, 2, 3, 4, 5, 1], 40)
            finish(engine)
        return len(runner.steps), runner.num_fed

    plain_steps, _ = count_steps_and_rows(None)
    eager_steps, eager_rows = count_steps_and_rows(Drafter(30, learns_ngrams=True))
    _, thrifty_rows = count_steps_and_rows(Drafter(0, learns_ngrams=True))
    assert eager_steps < 0.6 * plain_steps
    assert thrifty_rows < eager_rows
