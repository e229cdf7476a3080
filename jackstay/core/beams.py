"""Beam search on any runtime that gives top log-probabilities, by transformers' default rules.

Each step asks for one token of every beam. The prefix cache holds the rest. A runtime that has a
search of its own does the whole of it instead.
"""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jackstay.core.detokenizer import Detokenizer
from jackstay.core.runtime import BeamSearcher, TokenLogprob, Update
from jackstay.core.sequence import Sequence
from jackstay.core.tasks import run_together

DEFAULT_LENGTH_PENALTY = 1.0


class Beam(NamedTuple):
    tokens: tuple[TokenLogprob, ...] = ()
    """With the end token, if the beam has reached one."""
    logprob: float = 0.0


async def answer_with_beams(sequences: list[Sequence]) -> None:
    """Give each sequence one beam, the best first."""
    for sequence, update in zip(sequences, await _find_beams(sequences[0]), strict=False):
        written = Detokenizer(sequence.prepared.token_bytes)
        sequence.emit(await written.take(update))
        sequence.keep(written)
        sequence.finish(update.finish_reason or "length")


async def _find_beams(sequence: Sequence) -> list[Update]:
    request, runtime = sequence.prepared.request, sequence.services.runtime
    width = request.beam_width or 1
    penalty = DEFAULT_LENGTH_PENALTY if request.length_penalty is None else request.length_penalty
    if not isinstance(runtime, BeamSearcher):
        beams = await _search(sequence, width, penalty)
        return [_to_update(beam, sequence.prepared.end_token_ids) for beam in beams]
    updates = await runtime.search_beams(replace(sequence.make_job(), sampling={}), width, penalty)
    sequence.services.metrics.output_tokens += sum(len(update.token_ids) for update in updates)
    return updates


def _to_update(beam: Beam, end_token_ids: tuple[int, ...]) -> Update:
    update = Update(logprobs=list(beam.tokens), finish_reason="length")
    if beam.tokens[-1].token_id in end_token_ids:
        update.finish_reason, update.end_logprob = "stop", update.logprobs.pop().logprob
    update.token_ids = [token.token_id for token in update.logprobs]
    return update


async def _search(sequence: Sequence, width: int, penalty: float) -> list[Beam]:
    ends = sequence.prepared.end_token_ids
    score = partial(_score, length_penalty=penalty)
    # Enough that `width` of them go on, even if every end token is among the best.
    num_candidates = max(2, 1 + len(ends)) * width
    room = sequence.services.runtime.max_prompt_len - len(sequence.tokens) + 1
    running: list[Beam] = [Beam()]
    finished: list[Beam] = []
    for _ in range(min(sequence.num_tokens_left, room)):
        grown = await run_together([_grow(sequence, beam, num_candidates) for beam in running])
        ranked = sorted((beam for some in grown for beam in some), key=lambda beam: -beam.logprob)
        finished += [beam for beam in ranked[:width] if beam.tokens[-1].token_id in ends]
        finished = sorted(finished, key=score, reverse=True)[:width]
        running = [beam for beam in ranked if beam.tokens[-1].token_id not in ends][:width]
        if len(finished) == width and score(running[0]) <= score(finished[-1]):
            break
    return sorted(finished + running, key=score, reverse=True)[:width]


async def _grow(sequence: Sequence, beam: Beam, num_candidates: int) -> list[Beam]:
    job = replace(
        sequence.make_job(),
        prompt=sequence.tokens + [token.token_id for token in beam.tokens],
        max_tokens=1,
        end_token_ids=(),
        sampling={},
        num_top_logprobs=num_candidates,
    )
    async with aclosing(sequence.generate(job)) as updates:
        (chosen,) = [token async for update in updates for token in update.logprobs]
    return [
        Beam((*beam.tokens, TokenLogprob(token_id, logprob)), beam.logprob + logprob)
        for token_id, logprob in chosen.top
    ]


def _score(beam: Beam, length_penalty: float) -> float:
    return beam.logprob / len(beam.tokens) ** length_penalty
