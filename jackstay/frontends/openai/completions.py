"""/v1/completions."""

import secrets
from collections import Counter
from typing import Any, Self

from pydantic import AliasChoices, Field, StrictInt, field_validator, model_validator

from jackstay.frontends.http import Json
from jackstay.frontends.openai.bodies import MAX_CHOICES, Body
from jackstay.frontends.openai.fields import FieldError
from jackstay.frontends.openai.replies import ChoicesReply, name_token, spell_quotes
from jackstay.frontends.openai.streams import Outputs
from jackstay.types import Logprob, Output, Request


class CompletionBody(Body):
    only_as = {**Body.only_as, "logprobs": False, "top_logprobs": 0}  # noqa: RUF012

    prompt: list[str | list[StrictInt]] = Field(min_length=1)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    add_special_tokens: bool | None = None
    max_tokens: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("max_tokens", "n_predict")
    )

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if is_ids or isinstance(prompt, str) else prompt

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        if len(self.prompt) > 1 and len(self.prompt) * self.num_choices > MAX_CHOICES:
            raise FieldError("prompt", f"prompts times n may be at most {MAX_CHOICES}")
        if self.max_tokens == 0 and not self.echo:
            raise FieldError("max_tokens", "may be 0 only with echo")
        return self

    def to_requests(self) -> list[Request]:
        has_logprobs = self.logprobs is not None
        inputs = {
            "batch_id": secrets.token_hex(8) if len(self.prompt) > 1 else None,
            "add_special_tokens": self.add_special_tokens,
            "exclude_input_in_output": False if self.echo else None,
            "return_log_probs": has_logprobs or None,
            "top_logprobs": self.logprobs or None,
            "return_prompt_log_probs": (self.echo and (has_logprobs or self.max_tokens == 0))
            or None,
        }
        names = ("text_input" if isinstance(one, str) else "input_ids" for one in self.prompt)
        prompts = zip(names, self.prompt, strict=True)
        return [self._to_request(**{name: prompt}, **inputs) for name, prompt in prompts]


class TextReply(ChoicesReply[CompletionBody]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: str, outputs: Outputs) -> None:
        super().__init__(body, model, outputs)
        self._prompt_tokens: dict[int, list[Logprob]] = {}
        self._num_chars: Counter[int] = Counter()

    def _whole_choice(self, output: Output) -> Json:
        has_logprobs = self.body.logprobs is not None or self.body.score_options
        return {
            "text": output.text_output,
            **self._reasoning(output),
            "logprobs": self._spell_logprobs(output) if has_logprobs and output.has_news else None,
            "finish_reason": output.finish_reason or None,
            **spell_quotes(output.quotes),
        }

    _streamed_choice = _whole_choice

    def _spell_logprobs(self, output: Output) -> Json:
        index, prompt_tokens = output.sequence_index, self._take_prompt_tokens(output)
        tokens = [*prompt_tokens, *output.logprobs, *self._find_lone_end_token(output)]
        offsets = []
        for token in tokens:
            offsets.append(self._num_chars[index])
            self._num_chars[index] += _count_chars(token, output.text_output, offsets[-1])
        values: list[float | None] = [token["logprob"] for token in tokens]
        tops: list[Json | None] = [self._spell_top(token) for token in tokens]
        if prompt_tokens:  # Nothing predicts the first token.
            values[0] = tops[0] = None
        return {
            "tokens": [name_token(token, self.body) for token in tokens],
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
            **self._extra_logprobs(output),
        }

    def _take_prompt_tokens(self, output: Output) -> list[Logprob]:
        """They come once for each prompt, and begin each of its choices."""
        position = output.sequence_index // self.body.num_choices
        tokens = self._prompt_tokens.setdefault(position, output.prompt_logprobs)
        return [] if output.sequence_index in self._num_chars else tokens

    def _find_lone_end_token(self, output: Output) -> list[Logprob]:
        """Evaluation harnesses echo a prompt with `max_tokens` 1 and drop the last entry. So there
        must be one for that token even where it is the end token, which has no text.
        """
        is_lone = output.finish_reason == "stop" and not output.num_output_tokens
        if self.body.echo and self.body.max_tokens == 1 and is_lone:
            return [Logprob(id=-1, token="", bytes=[], logprob=output.cum_log_probs)]
        return []

    def _spell_top(self, token: Logprob) -> Json:
        """The likeliest tokens and the chosen one. Of two with the same text, the likelier."""
        top: Json = {}
        for rival in (*token.get("top", ()), token):
            top.setdefault(name_token(rival, self.body), rival["logprob"])
        return top


def _count_chars(token: Logprob, text: str, offset: int) -> int:
    """The characters that begin in a token. A special one has its name, if the text shows that."""
    if not token["bytes"]:
        return len(token["token"]) if text.startswith(token["token"], offset) else 0
    return sum(byte & 0xC0 != 0x80 for byte in token["bytes"])
