"""A runtime's log-probabilities as clients get them, with each token's text."""

import math
from collections.abc import Iterable

from jackstay.core.runtime import TokenLogprob
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Logprob


def spell_logprobs(entries: Iterable[TokenLogprob], tokenizer: Tokenizer) -> list[Logprob]:
    spelled = []
    for token_id, logprob, top in entries:
        spelled.append(entry := spell_token(token_id, logprob, tokenizer))
        if top:
            # JSON has no infinity, and a token that the mask forbids is no alternative.
            entry["top"] = [spell_token(*rival, tokenizer) for rival in top if rival[1] > -math.inf]
    return spelled


def spell_token(token_id: int, logprob: float, tokenizer: Tokenizer) -> Logprob:
    data = tokenizer.token_bytes[token_id]
    # A special token adds nothing to a text, so it goes by its name.
    text = data.decode(errors="replace") or tokenizer.hf.convert_ids_to_tokens(token_id) or ""
    return Logprob(id=token_id, token=text, bytes=list(data), logprob=logprob)
