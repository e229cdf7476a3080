"""A runtime's log-probabilities as clients get them, with each token's text."""

import math
from collections.abc import Iterable

from jackstay.core.runtime import TokenLogprob
from jackstay.errors import RequestError
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Logprob

MAX_LOGPROBS = 2**18


class LogprobBudget:
    """Each log-probability costs time on the event loop, and a guide can force a million tokens."""

    def __init__(self) -> None:
        self._num_left = MAX_LOGPROBS

    def spend(self, num_tokens: int, num_top: int | None) -> None:
        self._num_left -= num_tokens * (1 + (num_top or 0))
        if self._num_left < 0:
            raise RequestError(
                f"A request or a batch returns up to {MAX_LOGPROBS} log-probabilities. "
                "Ask for fewer tokens, sequences or `top_logprobs`."
            )


def spell_logprobs(entries: Iterable[TokenLogprob], tokenizer: Tokenizer) -> list[Logprob]:
    spelled = []
    for token_id, logprob, top in entries:
        spelled.append(entry := spell_token(token_id, logprob, tokenizer))
        if top:
            # JSON has no infinity, and a token that the mask forbids is no alternative.
            entry["top"] = [spell_token(*rival, tokenizer) for rival in top if rival[1] > -math.inf]
    return spelled


def remove_seam(entries: list[Logprob]) -> list[Logprob]:
    """Drop the space in front, so that the tokens spell the reply and their sum is unchanged."""
    first, *rest = entries
    if first["token"] != " " or not rest:
        return [_strip_space(first), *rest]
    for entry in (rest[0], *rest[0].get("top", ())):
        entry["logprob"] += first["logprob"]
    return rest


def _strip_space(entry: Logprob) -> Logprob:
    stripped = entry.copy()
    if entry["token"].startswith(" "):
        stripped["token"], stripped["bytes"] = entry["token"][1:], entry["bytes"][1:]
    if "top" in entry:
        # " Yes" and "Yes" are now one text, for which the likelier stands.
        rivals: dict[str, Logprob] = {}
        for rival in map(_strip_space, entry["top"]):
            rivals.setdefault(rival["token"], rival)
        stripped["top"] = list(rivals.values())
    return stripped


def spell_token(token_id: int, logprob: float, tokenizer: Tokenizer) -> Logprob:
    data = tokenizer.token_bytes[token_id]
    # A special token adds nothing to a text, so it goes by its name.
    text = data.decode(errors="replace") or tokenizer.hf.convert_ids_to_tokens(token_id) or ""
    return Logprob(id=token_id, token=text, bytes=list(data), logprob=logprob)
