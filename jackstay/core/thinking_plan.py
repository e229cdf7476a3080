"""Whether a request thinks before it answers, for how long, and how the thought is closed."""

import re
from dataclasses import dataclass

from jackstay.errors import RequestError
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Request

OPENING_TAG = "<think>"
END_TAG = "</think>"
# Reasoning models are trained with a blank line between the thought and the answer.
_GAP = "\n\n"
CLOSING = END_TAG + _GAP


@dataclass(frozen=True, slots=True)
class ThinkingPlan:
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
        is_tag = re.fullmatch(r"[<\[]/\w+.", self.end)
        return self.end.replace("/", "", 1) if is_tag else OPENING_TAG


def will_think(request: Request, is_reasoning_model: bool) -> bool:
    if request.score_options or request.searches_beams or request.max_tokens == 0:
        return False
    is_bound = request.guided_decoding_guide_type or request.tool_choice == "required"
    is_free_turn = bool(request.messages and not is_bound and not request.reply_prefix)
    if not _asks_to_think(request):
        return is_reasoning_model and is_free_turn and request.thinking_budget != 0
    # A model that never learned the tags would give its whole answer as the thought, and then
    # have nothing left to say. A guide, a prefix or the caller's own marker makes it go on.
    return is_reasoning_model or not is_free_turn or (request.thinking_end or END_TAG) != END_TAG


def plan_thinking(
    request: Request, tokenizer: Tokenizer, max_tokens: int, prompt_room: int, is_open: bool
) -> ThinkingPlan:
    """The prompt may grow by `prompt_room` tokens. `is_open` says that it ends inside the tags."""
    end = request.thinking_end or END_TAG
    gap = "" if end[-1].isspace() else _GAP
    closing = tokenizer.encode_continuation(end + gap + (request.reply_prefix or ""))
    room = prompt_room - len(closing)
    is_asked = _asks_to_think(request)
    budget = _fit_budget(request, max_tokens, room) if is_asked else max(min(max_tokens, room), 1)
    special = tokenizer.special_token_ids.get(end)
    end_token_ids = () if special is None else (special,)
    return ThinkingPlan(end, budget, end_token_ids, closing, needs_tag=not (is_asked or is_open))


def _asks_to_think(request: Request) -> bool:
    return bool(
        request.thinking_budget or (request.thinking_end and request.thinking_budget is None)
    )


def _fit_budget(request: Request, max_tokens: int, room: int) -> int:
    limit = min(max_tokens - 1, room)
    half = max(min(max_tokens // 2, limit), 1)
    budget = request.thinking_budget or half
    if request.max_tokens is None and budget >= limit:
        budget = half  # The caller set no limit and cannot know the context's, so make it fit.
    if budget > limit:
        raise RequestError(
            f"`thinking_budget` is {budget}, and at most {max(limit, 0)} leaves room for an "
            "answer. `max_tokens` counts the thinking too."
        )
    return budget
