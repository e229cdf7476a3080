"""A request's text or chat as prompt tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from jackstay.core.chat.call_format import CallFormat
from jackstay.core.chat.messages import (
    Json,
    join_paragraphs,
    parse_input,
    read_messages,
    read_tools,
)
from jackstay.core.chat.template import ChatTemplate
from jackstay.core.thinking_plan import CLOSING, OPENING_TAG
from jackstay.errors import RequestError
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Request

# Several times what any real text takes, even with its characters escaped in JSON.
_MAX_CHARS_PER_TOKEN = 32
_VARIABLES = TypeAdapter(dict[str, Any])


class Prompt(NamedTuple):
    token_ids: list[int]
    opens_thinking: bool = False
    """Whether the chat template leaves the model inside its thinking block."""
    tools: Sequence[Json] = ()
    call_format: CallFormat | None = None


def count_chars(request: Request) -> int:
    chat = (request.messages, request.tools, request.chat_template_kwargs, request.reply_prefix)
    return sum(map(len, filter(None, (request.text_input, request.input_ids, *chat))))


def read_quote_source(request: Request) -> str:
    if request.quote_source is not None:
        return request.quote_source
    if request.text_input is not None:
        return request.text_input
    messages = read_messages(request.messages) if request.messages else []
    if asked := [message for message in messages if message["role"] == "user"]:
        return asked[-1]["content"]
    raise RequestError("The guide has quotes, but there is no user message: send `quote_source`.")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_prompt_len: int) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._max_prompt_len = max_prompt_len
        # A longer text cannot fit, so it is refused without the time that tokenizing takes.
        self._max_chars = max_prompt_len * _MAX_CHARS_PER_TOKEN
        self.template_opens_thinking = _opens_thinking(self._template.render_greeting())

    def encode(self, request: Request, instruction: str, thinks: bool, num_kept: int = 0) -> Prompt:
        """A prompt that fits, or with `num_kept` its last tokens. Blocks, as `tokenize` does."""
        prompt = self.tokenize(request, instruction, thinks, may_cut=num_kept > 0)
        if num_kept:
            prompt = prompt._replace(token_ids=prompt.token_ids[-num_kept:])
        if len(prompt.token_ids) > self._max_prompt_len:
            raise self._too_long(request, f"{len(prompt.token_ids)} tokens")
        if not prompt.token_ids:
            raise RequestError(f"`{_name_prompt(request)}` is empty.")
        return prompt

    def tokenize(
        self, request: Request, instruction: str, thinks: bool, may_cut: bool = False
    ) -> Prompt:
        """Blocks for about a microsecond a character."""
        num_chars = count_chars(request) + len(instruction)
        # Of a plain text only the end is read. A chat must be rendered whole.
        if num_chars > self._max_chars and not (may_cut and request.messages is None):
            raise self._too_long(request, f"{num_chars} characters")
        if request.input_ids is not None:
            return Prompt(request.input_ids)
        if request.messages is not None:
            return self._encode_chat(request, instruction, thinks)
        text = join_paragraphs(instruction, request.text_input or "")[-self._max_chars :]
        return Prompt(self._tokenizer.encode(text, request.add_special_tokens is not False))

    def _encode_chat(self, request: Request, instruction: str, thinks: bool) -> Prompt:
        messages = read_messages(request.messages or "")
        if instruction:
            asked = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
            asked["content"] = join_paragraphs(asked["content"], instruction)
        tools = read_tools(request.tools) if request.tools and request.tool_choice != "none" else []
        variables = parse_input(
            "chat_template_kwargs", _VARIABLES, request.chat_template_kwargs or "{}"
        )
        if not thinks:  # The switch of models that can answer either way. Others do not read it.
            variables.setdefault("enable_thinking", False)
        text, call_format = self._template.render(messages, tools, variables)
        is_open = _opens_thinking(text)
        if not thinks:  # After thinking, the prefix follows the thought.
            text += (CLOSING if is_open else "") + self._tokenizer.escape(
                request.reply_prefix or ""
            )
        return Prompt(self._tokenizer.encode_escaped(text), is_open, tools, call_format)

    def _too_long(self, request: Request, size: str) -> RequestError:
        name = _name_prompt(request)
        return RequestError(
            f"The prompt in `{name}` has {size}, and this server takes {self._max_prompt_len} "
            "tokens at most."
        )


def _name_prompt(request: Request) -> str:
    names = ("text_input", "messages", "input_ids")
    return next(name for name in names if getattr(request, name) is not None)


def _opens_thinking(rendered: str) -> bool:
    return rendered.rstrip().endswith(OPENING_TAG)
