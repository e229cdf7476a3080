"""Thinking first: free text up to a marker or a budget, then the answer as a second job."""

import re
from dataclasses import dataclass

from jackstay.core.sampling import MAX_WORD_CHARS
from jackstay.errors import RequestError
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Request

OPENING_TAG = "<think>"
END_TAG = "</think>"
# Reasoning models are trained with a blank line between the thought and the answer.
_GAP = "\n\n"
CLOSING = END_TAG + _GAP


@dataclass(frozen=True, slots=True)
class Thinking:
    end: str
    budget: int
    end_token_ids: tuple[int, ...]
    """The marker's own token if that is special, and so never shows in the text."""
    closing: list[int]
    """What stands between the thought and the answer."""
    needs_tag: bool
    """True where the model decides: it thinks only if its reply opens with the tag."""

    @property
    def opening_tag(self) -> str:
        return (
            self.end.replace("/", "", 1) if re.fullmatch(r"[<\[]/\w+.", self.end) else OPENING_TAG
        )


def asks_to_think(request: Request) -> bool:
    return bool(
        request.thinking_budget or (request.thinking_end and request.thinking_budget is None)
    )


def may_think_unasked(request: Request) -> bool:
    """Only a free turn of a chat is left to a reasoning model's own habit."""
    is_bound = request.guided_decoding_guide_type or request.reply_prefix
    return bool(request.messages and not is_bound and request.thinking_budget != 0)


def plan_thinking(
    request: Request, tokenizer: Tokenizer, max_tokens: int, prompt_room: int, needs_tag: bool
) -> Thinking:
    """`prompt_room` is how many tokens the prompt may grow by and still be taken."""
    end = request.thinking_end or END_TAG
    if len(end) > MAX_WORD_CHARS:
        raise RequestError(f"`thinking_end` takes up to {MAX_WORD_CHARS} characters.")
    gap = "" if end[-1].isspace() else _GAP
    closing = tokenizer.encode_continuation(end + gap + (request.reply_prefix or ""))
    room = prompt_room - len(closing)
    if not asks_to_think(request):
        budget = max(min(max_tokens, room), 1)
    else:
        limit = min(max_tokens - 1, room)
        half = max(min(max_tokens // 2, limit), 1)
        budget = request.thinking_budget or half
        if request.max_tokens is None and budget >= limit:
            budget = half  # It is the context that is short, which the caller cannot know.
        if budget > limit:
            raise RequestError(
                f"`thinking_budget` is {budget}, and at most {max(limit, 0)} leaves room for an "
                "answer. `max_tokens` counts the thinking too."
            )
    special = tokenizer.special_token_ids.get(end)
    return Thinking(end, budget, () if special is None else (special,), closing, needs_tag)
