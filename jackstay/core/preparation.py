"""The tokenize step: a request in a runtime's terms. Whatever does not fit the model is refused."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jackstay.config import Limits
from jackstay.core.admission import Ticket
from jackstay.core.logprobs import LogprobBudget
from jackstay.core.prompts import PromptEncoder, count_chars
from jackstay.core.runtime import CacheScope, Runtime
from jackstay.core.sampling import encode_bad_words, read_sampling, read_words
from jackstay.core.seam import find_seam, list_spaces
from jackstay.core.thinking_plan import OPENING_TAG, ThinkingPlan, plan_thinking, will_think
from jackstay.core.tools.toolbox import Toolbox, make_toolbox
from jackstay.errors import RequestError
from jackstay.guides import Guide
from jackstay.guides.compiled import CompiledGuide
from jackstay.guides.scheduler import Share
from jackstay.guides.translation import Seam
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Request, SamplingParams

# Up to here, tokenizing on the loop delays other requests by less than one model step.
_MAX_INLINE_CHARS = 8192
# Each word is a call to the tokenizer, which costs about as much as this many characters.
_CHARS_PER_CALL = 64
_NO_END_TOKEN = -1


class Spelling(NamedTuple):
    token_ids: list[int]
    has_seam: bool
    """Whether they begin with a space that is no part of the text."""


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: Request
    request_id: int
    share: Share
    logprob_budget: LogprobBudget
    cache: CacheScope
    prompt: list[int]
    echo: str
    """The prompt as text, if the reply is to begin with it."""
    max_tokens: int
    """For all that a sequence generates, with its thinking and its tool calls."""
    end_token_ids: tuple[int, ...]
    sampling: SamplingParams
    stop_words: tuple[str, ...]
    bad_words: tuple[str, ...]
    bad_word_ids: tuple[tuple[int, ...], ...]
    thinking: ThinkingPlan | None
    toolbox: Toolbox | None
    token_bytes: list[bytes]
    """What each token adds to the reply's text."""
    seam: Seam
    options: list[list[Spelling]]
    """The ways to write each of `score_options` after the prompt."""
    guide: CompiledGuide | None = None
    """The compile step adds it."""


class Preparer:
    def __init__(self, tokenizer: Tokenizer, runtime: Runtime, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._runtime = runtime
        self._limits = limits
        self._special_ids = frozenset(tokenizer.special_token_ids.values())
        self._max_prompt_len = min(runtime.max_prompt_len, runtime.max_seq_len - 1)
        self._prompts = PromptEncoder(tokenizer, self._max_prompt_len)
        self._is_reasoning_model = (
            self._prompts.template_opens_thinking or OPENING_TAG.encode() in tokenizer.token_bytes
        )

    async def tokenize(
        self, request: Request, guide: Guide | None, ticket: Ticket
    ) -> PreparedRequest:
        words = (request.bad_words, request.embedding_bias_words, request.score_options)
        num_chars = count_chars(request)
        num_chars += sum(len(word) + _CHARS_PER_CALL for some in words for word in some or ())
        if request.describe_guide:
            num_chars += len(request.guided_decoding_guide or "")
        # The rows of a batch would all be tokenized in the same turn of the loop.
        if num_chars <= _MAX_INLINE_CHARS and not (request.may_call_tools or request.batch_id):
            return self._prepare(request, guide, ticket)
        async with ticket.tokenizing:
            return await asyncio.to_thread(self._prepare, request, guide, ticket)

    def describe_prompt(self, request: Request) -> str:
        """The reply to `tokenize_only`, also for a prompt too long to be answered. Blocks."""
        thinks = will_think(request, self._is_reasoning_model)
        token_ids = self._prompts.tokenize(request, "", thinks).token_ids
        self._check_known([0, *token_ids])
        return json.dumps(
            {
                "tokens": token_ids,
                "token_strs": self._tokenizer.hf.convert_ids_to_tokens(token_ids),
                "prompt": self._tokenizer.hf.decode(token_ids, clean_up_tokenization_spaces=False),
                "max_model_len": self._runtime.max_seq_len,
            }
        )

    def _prepare(self, request: Request, guide: Guide | None, ticket: Ticket) -> PreparedRequest:
        stop_words, bad_words = read_words(request.stop_words), read_words(request.bad_words)
        end_token_ids = self._read_end_tokens(request, guide, stop_words)
        sampling = self._read_sampling(request, guide)
        bad_word_ids = encode_bad_words(bad_words, self._tokenizer)

        thinks = will_think(request, self._is_reasoning_model)
        instruction = guide.describe() if guide and request.describe_guide else ""
        encoded = self._prompts.encode(request, instruction, thinks, self._read_num_kept(request))
        prompt, toolbox = encoded.token_ids, None
        if request.may_call_tools and encoded.call_format:
            toolbox = make_toolbox(request, encoded.tools, encoded.call_format)
            example = encoded.call_format.markers.unmark(encoded.call_format.example)
            self._check_known(self._tokenizer.encode_escaped(example))
        max_tokens = self._read_max_tokens(request, len(prompt))
        room = self._max_prompt_len - len(prompt)
        thinking = None
        if thinks:
            is_open = encoded.opens_thinking
            thinking = plan_thinking(request, self._tokenizer, max_tokens, room, is_open)
            self._check_known(thinking.closing)
        self._check_known(prompt, *bad_word_ids)
        seam = find_seam(thinking.closing if thinking else prompt, self._tokenizer.token_bytes)
        options = [
            self._spell_option(request, text, seam, room) for text in request.score_options or ()
        ]
        return PreparedRequest(
            request=request,
            request_id=ticket.request_id,
            share=ticket.share,
            logprob_budget=ticket.logprob_budget,
            cache=self._read_cache_scope(request, ticket.tenant, prompt),
            prompt=prompt,
            echo=self._read_echo(request, prompt),
            max_tokens=max_tokens,
            end_token_ids=end_token_ids,
            sampling=sampling,
            stop_words=stop_words,
            bad_words=bad_words,
            bad_word_ids=bad_word_ids,
            seam=seam,
            thinking=thinking,
            toolbox=toolbox,
            token_bytes=(
                self._tokenizer.token_bytes_with_specials
                if request.skip_special_tokens is False
                else self._tokenizer.token_bytes
            ),
            options=options,
        )

    def _check_known(self, *texts: Sequence[int]) -> None:
        """Tokens are often added to a tokenizer alone. One would fail a runtime's whole batch."""
        if (last := max(map(max, texts))) >= self._runtime.num_logits:
            name = self._tokenizer.hf.convert_ids_to_tokens(last) or last
            raise RequestError(f"The request holds the token {name!r}, which the model lacks.")

    def _read_num_kept(self, request: Request) -> int:
        """How many tokens a prompt is cut to, or 0 if it is not cut."""
        if request.truncate_prompt_tokens != -1:
            return request.truncate_prompt_tokens or 0
        context = self._runtime.max_seq_len
        for_reply = request.max_tokens or min(self._limits.default_max_tokens, context // 4)
        return max(min(self._max_prompt_len, context - for_reply), 1)

    def _read_echo(self, request: Request, prompt: list[int]) -> str:
        if request.exclude_input_in_output is not False:
            return ""
        if request.text_input is not None and not request.truncate_prompt_tokens:
            return request.text_input
        return self._tokenizer.hf.decode(prompt)

    def _read_cache_scope(self, request: Request, tenant: str, prompt: list[int]) -> CacheScope:
        names = (tenant, request.cache_salt or "", request.cache_key or "")
        partition = hashlib.blake2b(ascii(names).encode(), digest_size=16).digest()
        # Only a template makes special tokens, so no text in a message can pass for its end.
        ends = tuple(at for at, id_ in enumerate(prompt, 1) if id_ in self._special_ids)
        owner = partition if request.cache_salt else secrets.token_bytes(16)
        return CacheScope(partition, owner, ends)

    def _read_sampling(self, request: Request, guide: Guide | None) -> SamplingParams:
        sampling = read_sampling(request, self._tokenizer)
        if (last := max(sampling.get("logit_bias", ()), default=0)) >= self._runtime.num_logits:
            raise RequestError(f"`logit_bias` names the token {last}, which the model lacks.")
        if guide:
            sampling.pop("min_tokens", None)
        return sampling

    def _read_end_tokens(
        self, request: Request, guide: Guide | None, stop_words: tuple[str, ...]
    ) -> tuple[int, ...]:
        ends, end_id = self._tokenizer.end_token_ids, request.end_id
        stop_token_ids = request.stop_token_ids or []
        if (last := max(stop_token_ids, default=0)) >= self._runtime.num_logits:
            raise RequestError(f"`stop_token_ids` names the token {last}, which the model lacks.")
        if end_id is not None and end_id not in ends:
            if guide:
                raise RequestError(
                    f"`end_id` is {end_id}, but a guided reply ends with one of the model's end "
                    f"tokens, {list(ends)}. Leave `end_id` out."
                )
            if not _NO_END_TOKEN <= end_id < self._runtime.num_logits:
                raise RequestError(
                    f"`end_id` must be a token id below {self._runtime.num_logits}, or -1 for none."
                )
            ends = () if end_id == _NO_END_TOKEN else (end_id,)
        if guide:
            # Its masks let no special token through. An ordinary one could cut the reply short.
            if ordinary := set(stop_token_ids) - self._special_ids:
                raise RequestError(
                    f"`stop_token_ids` names {min(ordinary)}, which is no special token. Beside a "
                    "guide, send its text as a stop word."
                )
            return ends
        # A special token never shows in the text, so as a stop word it would never match.
        specials = self._tokenizer.special_token_ids
        named = (specials[word] for word in stop_words if word in specials)
        known = (id_ for id_ in named if id_ < self._runtime.num_logits)
        return tuple(dict.fromkeys([*ends, *known, *stop_token_ids]))

    def _read_max_tokens(self, request: Request, num_prompt_tokens: int) -> int:
        room = self._runtime.max_seq_len - num_prompt_tokens
        min_tokens = request.sampling.get("min_tokens", 0)
        default = max(self._limits.default_max_tokens, min_tokens) + (request.thinking_budget or 0)
        max_tokens = min(room, default) if request.max_tokens is None else request.max_tokens
        if max_tokens > room:
            raise RequestError(
                f"`max_tokens` is {max_tokens}, but a prompt of {num_prompt_tokens} tokens leaves "
                f"{room} of the context's {self._runtime.max_seq_len}."
            )
        if min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is {min_tokens}, above `max_tokens` ({max_tokens}).")
        return max_tokens

    def _spell_option(self, request: Request, text: str, seam: Seam, room: int) -> list[Spelling]:
        """In a chat the turn must end there, or "card" would count "card lost" too."""
        ending = self._tokenizer.end_token_ids[:1] if request.messages is not None else ()
        spellings = [
            Spelling([*self._tokenizer.encode_continuation(space + text), *ending], bool(space))
            for space in list_spaces(seam, text)
        ]
        if not text or any(len(each.token_ids) > room for each in spellings):
            raise RequestError(
                f"Each of `score_options` must have from 1 to {room} tokens beside this prompt."
            )
        self._check_known(*(each.token_ids for each in spellings))
        return spellings
