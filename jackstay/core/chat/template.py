"""A model's chat template, with what probe chats have shown that it can do."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

from jackstay.core.chat import format_learning
from jackstay.core.chat.call_format import CallFormat, make_own_format
from jackstay.core.chat.messages import Json
from jackstay.core.chat.outlines import keeps_every_text, make_probe_chat, outline_of
from jackstay.core.chat.reshaping import Abilities, CallStyle, IdStyle, reshape
from jackstay.core.chat.tool_prompt import describe_tools
from jackstay.errors import RequestError
from jackstay.models.tokenizer import Tokenizer

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {format_learning.KEY: {"type": "string"}},
    "required": [format_learning.KEY],
}
_PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A probe", "parameters": _PROBE_PARAMETERS},
    }
    for name in (format_learning.NAME, format_learning.OTHER_NAME)
]
_NO_CONTENTS: tuple[Literal[""] | None, ...] = ("", None)
_AS_GIVEN = Abilities(has_system=True, has_many_systems=True, repeats_roles=True, shows_tools=True)
# What transformers' renderer takes as arguments of its own, and not as a template's variables.
_RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)


class RenderedChat(NamedTuple):
    text: str
    """For `Tokenizer.encode_escaped`: special tokens that were typed in the chat are escaped."""
    call_format: CallFormat
    """The one in which this prompt asks the model to call."""


class _Refusal(Exception):
    """The template raised an error."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = tokenizer.hf.special_tokens_map
        self._own_format = self.call_format = make_own_format(tokenizer)
        self._needs_descriptions = False
        self._no_tools: list[Json] | None = None
        if not self._keeps("U", _AS_GIVEN):
            self._no_tools = []  # Some templates loop over `tools` without looking.
        self.abilities = Abilities(
            has_system=self._keeps("S U", _AS_GIVEN),
            has_many_systems=self._keeps("S S U A S U", _AS_GIVEN),
            repeats_roles=self._keeps("A U U A A U", _AS_GIVEN),
        )
        self._probe_tools()
        self._keeps_outline = lru_cache(maxsize=256)(self._keeps)

    def render(
        self, messages: list[Json], tools: list[Json], variables: Mapping[str, Any]
    ) -> RenderedChat:
        """The prompt for the assistant's next turn, in which no part of the chat is missing.

        What a template drops can depend on the order of a chat's roles, so a probe of the same
        outline goes first. Where that loses a text, or the template refuses, less is asked of it.
        """
        if not self._tokenizer.hf.chat_template:
            raise RequestError(
                "This model has no chat template, so it cannot take `messages`. "
                "Send a plain prompt (`text_input`, or --raw)."
            )
        if reserved := variables.keys() & {*_RESERVED_VARIABLES, *self._special_tokens}:
            raise RequestError(f"`chat_template_kwargs` cannot set `{min(reserved)}`.")
        messages, tools, variables = self._tokenizer.escape([messages, tools, dict(variables)])
        outline, problem = outline_of(messages), "it leaves a message out"
        for abilities in self._ask_ever_less():
            try:
                rendered = self._render(messages, tools, abilities, **variables)
            except _Refusal as refusal:
                problem = str(refusal)
                continue
            if self._keeps_outline(outline, abilities, has_tools=bool(tools)):
                return RenderedChat(rendered, self._format_of(abilities))
        raise RequestError(f"The model's chat template refused `messages`: {problem}")

    def render_greeting(self) -> str:
        """The prompt for a chat of one message, or "" if there is none."""
        return self._try(make_probe_chat("U"), self.abilities)

    def _ask_ever_less(self) -> Iterator[Abilities]:
        yield (known := self.abilities)
        style = known.call_style and replace(known.call_style, keeps_words=False)
        yield Abilities(shows_tools=known.shows_tools, call_style=style)
        yield replace(known, shows_tools=False)
        yield Abilities(has_system=known.has_system)
        yield Abilities()
        yield Abilities(has_assistant=False)

    def _format_of(self, abilities: Abilities) -> CallFormat:
        return self.call_format if abilities.call_style else self._own_format

    def _render(
        self, messages: list[Json], tools: list[Json], abilities: Abilities, /, **variables: Any
    ) -> str:
        instruction = ""
        if tools and not abilities.shows_tools:
            call_format = self._format_of(abilities)
            instruction = describe_tools(tools, call_format.markers.unmark(call_format.example))
            tools = []
        return self._apply(reshape(messages, abilities, instruction), tools, True, variables)

    def _apply(
        self, turns: list[Json], tools: list[Json], is_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        # Unlike `apply_chat_template`, this keeps a `content` of None, which some templates need.
        from transformers.utils.chat_template_utils import render_jinja_template

        shown = [_with_every_field(tool, self._needs_descriptions) for tool in tools]
        try:
            (text,), _ = render_jinja_template(
                conversations=[turns],
                tools=shown or self._no_tools,
                chat_template=self._tokenizer.hf.get_chat_template(tools=shown or None),
                add_generation_prompt=is_prompt,
                **self._special_tokens,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise _Refusal(error) from None
        return text

    def _try(self, messages: list[Json], abilities: Abilities, has_tools: bool = False) -> str:
        try:
            return self._render(messages, _PROBE_TOOLS if has_tools else [], abilities)
        except _Refusal:
            return ""

    def _keeps(self, outline: str, abilities: Abilities, has_tools: bool = False) -> bool:
        chat = make_probe_chat(outline)
        text = self._try(chat, abilities, has_tools)
        return keeps_every_text(chat, text) and (not has_tools or format_learning.NAME in text)

    def _probe_tools(self) -> None:
        """A template's own tools are used only together with a call format that can be learned."""
        self._needs_descriptions = not self._keeps("U", _AS_GIVEN, has_tools=True)
        shown = self._try(make_probe_chat("U"), _AS_GIVEN, has_tools=True)
        shows_tools = format_learning.OTHER_NAME in shown and format_learning.KEY in shown
        known = replace(self.abilities, shows_tools=shows_tools)

        def keeps(outline: str, style: CallStyle) -> bool:
            return self._keeps(outline, replace(known, call_style=style), has_tools=True)

        for ids, as_text, no_content in product(get_args(IdStyle), (False, True), _NO_CONTENTS):
            style = CallStyle(ids, as_text, no_content)
            if not keeps("U a1 T0 A U", style):
                continue
            if keeps("U a2 T0 T1 A U", parallel := replace(style, has_parallel_calls=True)):
                style = parallel
            if keeps("U A1 T0 A U", with_words := replace(style, keeps_words=True)):
                style = with_words
            abilities = replace(known, call_style=style)
            render = partial(self._render_reply, abilities, style)
            if call_format := format_learning.learn_format(self._tokenizer, render):
                self.abilities, self.call_format = abilities, call_format
                return

    def _render_reply(self, abilities: Abilities, style: CallStyle, reply: Json | None) -> str:
        if reply and len(reply.get("tool_calls", ())) > 1 and not style.has_parallel_calls:
            return ""
        chat = [{"role": "user", "content": format_learning.QUESTION}, *filter(None, [reply])]
        tools = _PROBE_TOOLS if abilities.shows_tools else []
        try:
            return self._apply(reshape(chat, abilities), tools, reply is None, {})
        except _Refusal:
            return ""


def _with_every_field(tool: Json, describes_parameters: bool) -> Json:
    """Fill in what OpenAI leaves optional and some templates read without looking."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    parameters = function["parameters"] = _NO_PARAMETERS | function.get("parameters", {})
    if describes_parameters and isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            key: {"description": "", **schema} if isinstance(schema, dict) else schema
            for key, schema in properties.items()
        }
    return {**tool, "function": function}
