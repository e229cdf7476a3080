"""How likely the model finds text that it is given: a prompt, or each option after a prompt."""

from contextlib import aclosing
from dataclasses import replace

from jackstay.core.detokenizer import Piece
from jackstay.core.logprobs import spell_logprobs, spell_token
from jackstay.core.runtime import TokenLogprob
from jackstay.core.seam import trim_prompt
from jackstay.core.sequence import Sequence
from jackstay.types import Logprob


async def score_prompt(sequence: Sequence) -> list[Logprob]:
    """Nothing comes before the first token, so it counts as certain."""
    prompt, tokenizer = sequence.prepared.prompt, sequence.services.tokenizer
    request = sequence.prepared.request
    # The OpenAI API repeats them in each choice.
    num_tokens = len(prompt) * request.num_sequences
    sequence.prepared.logprob_budget.spend(num_tokens, request.top_logprobs)
    scored = await _score(sequence, prompt, 1) if len(prompt) > 1 else []
    return [spell_token(prompt[0], 0.0, tokenizer), *spell_logprobs(scored, tokenizer)]


async def score_option(sequence: Sequence) -> None:
    """Answer with the option that has this sequence's index. The prefix cache holds the prompt."""
    prepared, index = sequence.prepared, sequence.output.sequence_index
    prompt, texts = (
        trim_prompt(prepared.prompt, prepared.seam),
        prepared.request.score_options or [],
    )
    pieces = [
        Piece(
            texts[index], await _score(sequence, prompt + token_ids, len(prompt)), has_seam=has_seam
        )
        for token_ids, has_seam in prepared.options[index]
    ]
    sequence.emit(best := max(pieces, key=_sum_logprobs))
    sequence.output.cum_log_probs = _sum_logprobs(best)
    sequence.finish("stop")


def _sum_logprobs(piece: Piece) -> float:
    return sum(token.logprob for token in piece.logprobs)


async def _score(sequence: Sequence, tokens: list[int], start: int) -> list[TokenLogprob]:
    job = replace(sequence.make_job(), prompt=tokens, max_tokens=0, score_from=start, sampling={})
    async with aclosing(sequence.generate(job)) as updates:
        return [token async for update in updates for token in update.prompt_logprobs]
