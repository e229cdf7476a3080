"""A request's text or chat as prompt tokens."""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json
from typing_extensions import TypedDict

from jackstay.core.thinking_plan import CLOSING, OPENING_TAG
from jackstay.core.validation import explain
from jackstay.errors import RequestError
from jackstay.models.tokenizer import Json, Tokenizer
from jackstay.types import Request


class _TextPart(TypedDict):
    type: Literal["text"]
    text: str


@with_config(ConfigDict(extra="allow"))
class _Function(TypedDict):
    name: str
    arguments: NotRequired[Json | str]


@with_config(ConfigDict(extra="allow"))
class _Tool(TypedDict):
    """A tool, or a call of one."""

    function: _Function


@with_config(ConfigDict(extra="allow"))
class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[_TextPart] | None]
    tool_calls: NotRequired[list[_Tool] | None]


# Several times what any real text takes, even with its characters escaped in JSON.
_MAX_CHARS_PER_TOKEN = 32
_MESSAGES = TypeAdapter(list[_Message])
_TOOLS = TypeAdapter(list[_Tool])


def count_chars(request: Request) -> int:
    texts = (request.text_input, request.messages, request.tools, request.reply_prefix)
    return sum(map(len, filter(None, texts))) + len(request.input_ids or ())


def read_quote_source(request: Request) -> str:
    if request.quote_source is not None:
        return request.quote_source
    if request.text_input is not None:
        return request.text_input
    messages = _parse("messages", _MESSAGES, request.messages or "[]")
    if asked := [message for message in messages if message["role"] == "user"]:
        return _plain(asked[-1])["content"]
    raise RequestError("The guide has quotes, but there is no user message: send `quote_source`.")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_prompt_len: int) -> None:
        self._tokenizer = tokenizer
        self._max_prompt_len = max_prompt_len
        # A longer text cannot fit, so it is refused without the time that tokenizing takes.
        self._max_chars = max_prompt_len * _MAX_CHARS_PER_TOKEN
        self.template_opens_thinking = _ends_in_thinking(tokenizer, may_think=True)
        self._closing = CLOSING if _ends_in_thinking(tokenizer, may_think=False) else ""

    def encode(self, request: Request, instruction: str, thinks: bool) -> list[int]:
        """Blocks for about a microsecond a character."""
        if (num_chars := count_chars(request) + len(instruction)) > self._max_chars:
            raise self._too_long(request, f"{num_chars} characters")
        if request.input_ids is not None:
            prompt = request.input_ids
        elif request.messages is None:
            prompt = self._tokenizer.encode(_join(instruction, request.text_input or ""))
        else:
            prompt = self._encode_chat(request, instruction, thinks)
        if len(prompt) > self._max_prompt_len:
            raise self._too_long(request, f"{len(prompt)} tokens")
        if not prompt:
            raise RequestError(f"`{_name_prompt(request)}` is empty.")
        return prompt

    def _encode_chat(self, request: Request, instruction: str, thinks: bool) -> list[int]:
        messages = [_plain(message) for message in _parse("messages", _MESSAGES, request.messages)]
        if not messages:
            raise RequestError("`messages` is empty.")
        if instruction:
            asked = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
            asked["content"] = _join(asked["content"], instruction)
        tools = _parse("tools", _TOOLS, request.tools) if request.tools else None
        # After thinking, the prefix follows the thought.
        reply_prefix = "" if thinks else self._closing + (request.reply_prefix or "")
        return self._tokenizer.encode_chat(messages, tools, reply_prefix, may_think=thinks)

    def _too_long(self, request: Request, size: str) -> RequestError:
        name = _name_prompt(request)
        return RequestError(
            f"The prompt in `{name}` has {size}, and this server takes {self._max_prompt_len} "
            "tokens at most."
        )


def _name_prompt(request: Request) -> str:
    names = ("text_input", "messages", "input_ids")
    return next(name for name in names if getattr(request, name) is not None)


def _ends_in_thinking(tokenizer: Tokenizer, may_think: bool) -> bool:
    """Whether the chat template leaves the model inside its thinking block."""
    try:
        text = tokenizer.render_chat([{"role": "user", "content": "Hello"}], may_think=may_think)
    except RequestError:
        return False
    return text.rstrip().endswith(OPENING_TAG)


def _join(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _parse(name: str, adapter: TypeAdapter[Any], text: str | None) -> list[Json]:
    try:
        return adapter.validate_json(text or "")
    except ValidationError as error:
        raise RequestError(explain(error, name)) from None


def _plain(message: Json) -> Json:
    """OpenAI's spellings of a message as chat templates expect them."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        if isinstance(arguments := function.setdefault("arguments", {}), str):
            try:
                function["arguments"] = from_json(arguments or "{}")
            except ValueError:
                raise RequestError(
                    "`messages` has a tool call whose arguments are not JSON."
                ) from None
    role = "system" if message["role"] == "developer" else message["role"]
    present = {key: value for key, value in message.items() if value is not None}
    return {**present, "role": role, "content": content}
