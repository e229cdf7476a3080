"""No request can starve another of steps, slots or blocks. Time is counted in steps and rows."""

import random
from types import SimpleNamespace

import pytest

from jackstay.engine.admission import PATIENCE_STEPS
from jackstay.engine.speculation import Drafter
from jackstay.engine.throttle import SLOW_SHARE, Throttle
from tests.cpu.scripted import expected_reply, finish, make_engine, submit

HOG = 0


def make_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, 6), k=length)


def step_until_done(engine, decoding, max_steps, each_step=lambda: None):
    for _ in range(max_steps):
        each_step()
        if update := dict(engine.step()).get(decoding):
            assert update.token_ids == expected_reply(decoding.job)
            return
    pytest.fail(f"No reply within {max_steps} steps")


def ask_tiny(engine, runner, max_steps=4):
    """Returns the most rows in a step that it had to wait for."""
    runner.steps.clear()
    step_until_done(engine, submit(engine, [2, 4, 1], 4), max_steps)
    return max(map(sum, runner.steps))


def test_a_long_prompt_takes_a_small_part_of_the_steps_beside_a_tiny_request():
    engine, runner = make_engine(num_blocks=2100, max_tokens=256)
    long = submit(engine, make_prompt(8000))
    assert ask_tiny(engine, runner) <= 64 + 3
    while long.sequence.num_computed < 7000:
        engine.step()
    assert 64 < sum(runner.steps[-1]) < 128
    assert ask_tiny(engine, runner) < 32


@pytest.mark.parametrize("num_sequences", [64, 128])
@pytest.mark.parametrize("num_blocks", [100, 10_000], ids=["few blocks", "few slots"])
def test_many_endless_sequences_make_room_for_a_tiny_request(num_sequences, num_blocks):
    engine, runner = make_engine(num_blocks, 64, 256, drafter=Drafter(20, learns_ngrams=True))
    hogs = [submit(engine, [1, 2], 390, ends=(), request_id=HOG) for _ in range(num_sequences)]
    for _ in range(8):
        for _ in range(3):
            engine.step()
        assert ask_tiny(engine, runner) <= 64 + 16
    running = [hog.sequence for hog in hogs if hog.sequence.is_running]
    assert max(s.last_step for s in running) - min(s.last_step for s in running) < 40


def test_two_requests_of_many_sequences_both_get_slots():
    engine, _ = make_engine(num_blocks=1000, max_sequences=16)
    for request_id in (1, 2):
        for _ in range(32):
            submit(engine, [request_id], 50, ends=(), request_id=request_id)
        engine.step()
        engine.step()
    assert min(len(group.running) for group in engine.admission.groups.values()) >= 5


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_sequence_that_fills_the_cache_is_paused_for_a_tiny_request(prefix_cache):
    engine, runner = make_engine(num_blocks=100, max_tokens=16, prefix_cache=prefix_cache)
    long = submit(engine, make_prompt(398), 2)
    engine.step()
    ask_tiny(engine, runner)
    assert finish(engine)[long].token_ids == expected_reply(long.job)


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("num_blocks", [100, 1000], ids=["few blocks", "many blocks"])
def test_a_flood_of_small_requests_does_not_starve_a_long_one(num_blocks, prefix_cache):
    engine, _ = make_engine(num_blocks, max_tokens=32, prefix_cache=prefix_cache)
    rng = random.Random(0)

    def flood():
        while len(engine.admission.groups) + len(engine._newcomers) < 20:
            submit(engine, make_prompt(12, rng.random()), rng.randint(1, 4))

    flood()
    step_until_done(engine, submit(engine, make_prompt(398), 2), 3 * PATIENCE_STEPS, flood)


def test_ordinary_requests_fill_their_steps():
    engine, runner = make_engine(num_blocks=1000, max_sequences=64, max_tokens=256)
    for seed in range(16):
        submit(engine, make_prompt(150, seed), 12, ends=())
    finish(engine)
    assert min(sum(rows) for rows in runner.steps[:8]) > 240
    assert len(runner.steps) <= 10 + 12


class SlowGrammars:
    """Allows every token, and each mask moves a scripted clock on."""

    def __init__(self, step_s=0.01):
        self.engine, self.runner = make_engine(num_blocks=10_000, max_sequences=64, max_tokens=256)
        self.engine.throttle = Throttle(lambda: self.now, lambda: self.now)
        self.now = self.masks_s = 0.0
        self._step_s = step_s

    def submit(self, mask_s, max_tokens=10_000, **fields):
        def fill_bitmask(bitmask):
            self.now += mask_s
            self.masks_s += mask_s
            bitmask[:] = -1

        matcher = SimpleNamespace(
            fill_bitmask=fill_bitmask,
            consume=lambda token_ids: None,
            compute_forced_tokens=list,
            is_finished=bool,
        )
        guide = SimpleNamespace(new_matcher=lambda: matcher)
        return submit(self.engine, [1], max_tokens, ends=(), guide=guide, **fields)

    def step(self, num_steps=1):
        for _ in range(num_steps):
            self.now += self._step_s
            self.engine.step()


def count_tokens(decodings):
    return [len(decoding.cursor.tokens) - 1 for decoding in decodings]


def test_slow_grammars_share_a_small_part_of_the_time_and_still_advance():
    world = SlowGrammars()
    decodings = [world.submit(mask_s) for mask_s in (0, 0.02, 0.06, 0.02)]
    world.step(2000)
    quick, *slow = count_tokens(decodings)
    assert quick == 2000
    assert min(slow) > 5
    assert world.masks_s / world.now == pytest.approx(SLOW_SHARE, abs=0.02)


def test_a_request_of_many_slow_grammars_has_one_allowance_and_short_steps():
    world = SlowGrammars()
    slow = [world.submit(0.03, request_id=HOG) for _ in range(64)]
    world.step()
    assert world.now < 0.25
    started, tiny = world.now, world.submit(0, max_tokens=10)
    world.step(10)
    assert tiny.is_finished
    assert world.now - started < 0.25
    world.step(100)
    assert min(count_tokens(slow)) > 0


def test_a_slow_grammar_waits_a_moment_for_the_next_request():
    world = SlowGrammars()
    _, slow = world.submit(0, max_tokens=1), world.submit(0.3)
    world.step(10)
    assert count_tokens([slow]) == [1]
    world.step(60)
    assert count_tokens([slow]) > [1]


@pytest.mark.parametrize("costs", [[0.02], [0.0015] * 63], ids=["all slow", "none slow"])
def test_nobody_rests_without_cause(costs):
    world = SlowGrammars()
    for mask_s in costs:
        world.submit(mask_s, request_id=HOG)
    world.step(3)
    world.submit(costs[0])
    world.step(40)
    world.runner.steps.clear()
    world.step(60)
    assert sum(len(chunks) > 1 for chunks in world.runner.steps) == 60
