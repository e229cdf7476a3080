"""Everything that can refuse a request before it reaches the runtime."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from jackstay.config import Limits
from jackstay.core.guiding import Guiding
from jackstay.core.prompts import PromptEncoder, count_chars
from jackstay.core.runtime import Runtime
from jackstay.core.sampling import encode_bad_words, read_sampling, read_words
from jackstay.core.thinking import (
    OPENING_TAG,
    Thinking,
    asks_to_think,
    may_think_unasked,
    plan_thinking,
)
from jackstay.errors import RequestError
from jackstay.guides.compiled import CompiledGuide
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Request, SamplingParams

# Up to here, tokenizing on the loop delays other requests by less than one model step.
_MAX_INLINE_CHARS = 8192
_NO_END_TOKEN = -1


@dataclass(frozen=True, slots=True)
class Plan:
    """A request that was found in order, in the terms of a runtime."""

    request: Request
    prompt: list[int]
    max_tokens: int
    end_token_ids: tuple[int, ...]
    sampling: SamplingParams
    bad_word_ids: tuple[tuple[int, ...], ...]
    stop_words: tuple[str, ...]
    bad_words: tuple[str, ...]
    guide: CompiledGuide | None
    thinking: Thinking | None


class Planner:
    def __init__(
        self, tokenizer: Tokenizer, runtime: Runtime, guiding: Guiding, limits: Limits
    ) -> None:
        self._tokenizer = tokenizer
        self._runtime = runtime
        self._guiding = guiding
        self._limits = limits
        self._max_prompt_len = min(runtime.max_prompt_len, runtime.max_seq_len - 1)
        self._prompts = PromptEncoder(tokenizer, self._max_prompt_len)
        self._model_thinks = (
            self._prompts.template_opens_thinking or OPENING_TAG.encode() in tokenizer.token_bytes
        )

    async def plan(self, request: Request) -> Plan:
        guide = await self._guiding.compile(request) if request.guided_decoding_guide_type else None
        num_chars = count_chars(request) + sum(map(len, request.bad_words or ()))
        if request.describe_guide:
            num_chars += len(request.guided_decoding_guide or "")
        if num_chars <= _MAX_INLINE_CHARS:
            return self._plan(request, guide)
        return await asyncio.to_thread(self._plan, request, guide)

    def _plan(self, request: Request, guide: CompiledGuide | None) -> Plan:
        stop_words = read_words("stop_words", request.stop_words)
        end_token_ids = self._read_end_tokens(request.end_id, guide)
        if stop_words and not guide:
            # A special token never shows in the text, so its name would never match.
            specials = self._tokenizer.special_token_ids
            named = (specials[word] for word in stop_words if word in specials)
            known = (id_ for id_ in named if id_ < self._runtime.num_logits)
            end_token_ids = tuple(dict.fromkeys([*end_token_ids, *known]))
        bad_words = read_words("bad_words", request.bad_words)
        sampling = read_sampling(request)
        bad_word_ids = encode_bad_words(bad_words, self._tokenizer)
        # NVIDIA's default of 1 asks nothing of a guide that has no empty text.
        min_tokens = sampling.pop("min_tokens", 0) if guide else 0
        if guide and min_tokens and (min_tokens > 1 or guide.guide.matches("")):
            raise RequestError("`min_tokens` cannot go with a guide, which ends the reply itself.")

        is_asked = asks_to_think(request)
        thinks = is_asked or (self._model_thinks and may_think_unasked(request))
        instruction = guide.guide.describe() if guide and request.describe_guide else ""
        prompt = self._prompts.encode(request, instruction, thinks)
        max_tokens = self._read_max_tokens(request, len(prompt))
        thinking = None
        if thinks:
            needs_tag = not is_asked and not self._prompts.template_opens_thinking
            room = self._max_prompt_len - len(prompt)
            thinking = plan_thinking(request, self._tokenizer, max_tokens, room, needs_tag)
            self._check_known(thinking.closing)
        self._check_known(prompt, *bad_word_ids)
        return Plan(
            request=request,
            prompt=prompt,
            max_tokens=max_tokens,
            end_token_ids=end_token_ids,
            sampling=sampling,
            bad_word_ids=bad_word_ids,
            stop_words=stop_words,
            bad_words=bad_words,
            guide=guide,
            thinking=thinking,
        )

    def _check_known(self, *texts: Sequence[int]) -> None:
        """Tokens are often added to a tokenizer alone. One would fail a runtime's whole batch."""
        if (last := max(map(max, texts))) >= self._runtime.num_logits:
            name = self._tokenizer.hf.convert_ids_to_tokens(last)
            raise RequestError(f"The request holds the token {name!r}, which the model lacks.")

    def _read_end_tokens(self, end_id: int | None, guide: CompiledGuide | None) -> tuple[int, ...]:
        own = self._tokenizer.end_token_ids
        if end_id is None or end_id in own:
            return own
        if guide:
            raise RequestError(
                f"`end_id` is {end_id}, but a guided reply ends with one of the model's end "
                f"tokens, {list(own)}. Leave `end_id` out."
            )
        if not _NO_END_TOKEN <= end_id < self._runtime.num_logits:
            raise RequestError(
                f"`end_id` must be a token id below {self._runtime.num_logits}, or -1 for none."
            )
        return () if end_id == _NO_END_TOKEN else (end_id,)

    def _read_max_tokens(self, request: Request, num_prompt_tokens: int) -> int:
        room = self._runtime.max_seq_len - num_prompt_tokens
        min_tokens = request.sampling.get("min_tokens", 0)
        default = max(self._limits.default_max_tokens, min_tokens) + (request.thinking_budget or 0)
        max_tokens = request.max_tokens or min(room, default)
        if max_tokens > room:
            raise RequestError(
                f"`max_tokens` is {max_tokens}, but a prompt of {num_prompt_tokens} tokens leaves "
                f"{room} of the context's {self._runtime.max_seq_len}."
            )
        if min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is {min_tokens}, above `max_tokens` ({max_tokens}).")
        return max_tokens
