import pytest

from jackstay.engine.blocks import BlockPool
from jackstay.engine.fairness import SLOW_SHARE, Fairness
from jackstay.engine.scheduler import Scheduler, Sequence, StepLimits


def share_time(mask_costs_s, num_steps=2000, step_s=0.01):
    """Run on a scripted clock. Returns each sequence's turns, and the masks' share of the time."""
    now = 0.0
    fairness = Fairness(lambda: now, lambda: now)
    scheduler = Scheduler(BlockPool(10_000, 4), StepLimits(16, 64), copy_block=None)
    costs = {Sequence([index]): cost for index, cost in enumerate(mask_costs_s)}
    for sequence in costs:
        scheduler.add(sequence)
    for _ in range(num_steps):
        now += step_s
        for chunk in scheduler.schedule(fairness.choose_resting(scheduler.running)):
            with fairness.charge(chunk.sequence):
                now += costs[chunk.sequence]
                chunk.sequence.tokens.append(1)
            scheduler.record(chunk.sequence, chunk.end)
    return [len(sequence.tokens) - 1 for sequence in costs], 1 - num_steps * step_s / now


def test_slow_grammars_share_a_small_part_of_the_time_and_still_advance():
    turns, share = share_time([0.02, 0, 0.05, 0.02])
    assert turns[1] == 2000
    assert min(turns) > 10
    assert share == pytest.approx(SLOW_SHARE, abs=0.02)


def test_a_slow_grammar_waits_a_moment_for_the_next_request():
    now = 0.0
    fairness = Fairness(lambda: now, lambda: now)
    quick, slow = Sequence([1]), Sequence([2])
    for sequence, cost_s in ((quick, 0), (slow, 0.3)):
        with fairness.charge(sequence):
            now += cost_s
    assert fairness.choose_resting([slow]) == [slow]
    now += 0.5
    assert fairness.choose_resting([slow]) == []


@pytest.mark.parametrize("costs", [[0.05, 0.05], [0.001, 0]], ids=["all slow", "none slow"])
def test_nobody_rests_without_cause(costs):
    assert share_time(costs)[0] == [2000, 2000]
