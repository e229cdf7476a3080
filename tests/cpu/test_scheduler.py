import random
from unittest.mock import Mock

import pytest

from jackstay.core.runtime import Job
from jackstay.engine.decoding import Decoding
from jackstay.engine.engine import Engine
from jackstay.engine.scheduler import StepLimits
from jackstay.engine.speculation import Drafter
from jackstay.errors import ServerError
from tests.cpu.scripted import ScriptedRunner, expected_reply, finish, submit


def make_engine(num_blocks=64, max_sequences=8, max_tokens=64, prefix_cache=True, drafter=None):
    runner = ScriptedRunner(num_blocks)
    return Engine(runner, StepLimits(max_sequences, max_tokens), prefix_cache, drafter), runner


def count_cached(engine, prompt):
    decoding = submit(engine, prompt)
    return finish(engine)[decoding].num_cached_tokens


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_arrivals_and_cancellations_gives_each_job_its_own_reply(seed):
    rng = random.Random(seed)
    engine, runner = make_engine(
        num_blocks=rng.choice([12, 13, 20, 200]),
        max_sequences=rng.choice([1, 3, 16]),
        max_tokens=rng.choice([1, 5, 64]),
        prefix_cache=rng.random() < 0.8,
        drafter=Drafter(20, learns=True) if rng.random() < 0.6 else None,
    )
    stems = [rng.choices(range(1, 6), k=24) for _ in range(3)]
    wanted, updates = [], {}
    for _ in range(30):
        prompt = rng.choice(stems)[: rng.randint(1, 24)] + [3] * rng.randint(0, 4)
        wanted.append(submit(engine, prompt, rng.randint(1, 20)))
        if rng.random() < 0.2:
            engine.remove(wanted.pop(rng.randrange(len(wanted))))
        for _ in range(rng.randint(0, 3)):
            updates.update(engine.step())
    updates.update(finish(engine))

    assert [updates[each].token_ids for each in wanted] == [
        expected_reply(each.job) for each in wanted
    ]
    assert engine.scheduler.pool.num_available == runner.num_blocks


def test_a_long_prompt_is_fed_in_chunks_beside_running_replies():
    engine, runner = make_engine(max_tokens=8)
    submit(engine, [1, 2], max_tokens=4)
    engine.step()
    submit(engine, [3] * 20)
    finish(engine)
    assert runner.steps == [[2], [1, 7], [1, 7], [1, 6]]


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
    assert engine.scheduler.num_preemptions == 1
    assert list(updates) == [old, young]
    assert updates[young].token_ids == expected_reply(young.job)


def test_a_panic_in_one_grammar_fails_only_its_job():
    class Panic(BaseException):
        pass

    engine, _ = make_engine()
    guide = Mock(**{"new_matcher.side_effect": Panic})
    doomed = Decoding(Job([1], 4, (), guide=guide), ScriptedRunner.num_logits, jump_forward=True)
    engine.add(doomed)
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
    eager_steps, eager_rows = count_steps_and_rows(Drafter(30, learns=True))
    _, thrifty_rows = count_steps_and_rows(Drafter(0, learns=True))
    assert eager_steps < 0.6 * plain_steps
    assert thrifty_rows < eager_rows
