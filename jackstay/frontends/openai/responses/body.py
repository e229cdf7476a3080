"""The body of /v1/responses, which says what a chat says in other words."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from jackstay import types
from jackstay.frontends.http import Json
from jackstay.frontends.openai.bodies import Body
from jackstay.frontends.openai.chat import MAX_MESSAGES, MAX_TOOLS, Effort, TemplateFields
from jackstay.frontends.openai.fields import FieldError, Fields, JsonText, as_json
from jackstay.frontends.openai.messages import Function, Tool, ToolChoice, tool_inputs
from jackstay.frontends.openai.spellings import ResponseFormat

_NO_STATE = "this server stores nothing, so send the earlier items in input"
_ItemType = Literal["message", "function_call", "function_call_output", "reasoning"]


class Part(Fields):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""


def _text_as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[list[Part], BeforeValidator(_text_as_parts)]


def _join(parts: list[Part]) -> str:
    return "\n".join(part.text + part.refusal for part in parts)


class Item(Fields):
    # An output is usually sent back just as the SDK returned it.
    harmless = frozenset(
        {"caller", "encrypted_content", "id", "parsed_arguments", "phase", "status", "type"}
    )


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class CallItem(Item):
    call_id: str
    name: str
    arguments: JsonText = "{}"


class ResultItem(Item):
    call_id: str
    name: str | None = None
    output: Parts


class ReasoningItem(Item):
    content: list[Part] = Field([])
    summary: list[Part] = Field([])


AnyItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message=(
            f"an item's type must be one of {', '.join(get_args(_ItemType))}; "
            "in place of a reference, send the item itself"
        ),
    ),
]


class FunctionTool(Function):
    harmless = Function.harmless | {"output_schema", "type"}
    only_as = {"allowed_callers": ["direct"], "async": False, "defer_loading": False}  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            raise ValueError(
                f"the tool type {str(tool['type'])[:50]!r} is not supported; "
                "define a function tool, and run it in the client"
            )
        return tool


def _as_chat_format(format_: Any) -> Any:
    if isinstance(format_, dict) and format_.get("type") == "json_schema":
        return {
            key: v for key, v in format_.items() if key not in ("name", "description", "strict")
        }
    return format_


def _as_chat_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function", **function}:
            return {"type": "function", "function": function}
        case {"type": "allowed_tools", "tools": list(tools), **rest}:
            allowed = {**rest, "tools": list(map(_as_chat_choice, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


class TextOptions(Fields):
    harmless = frozenset({"verbosity"})

    format: Annotated[ResponseFormat, BeforeValidator(_as_chat_format)] | None = None


class Reasoning(Fields):
    harmless = frozenset({"context", "generate_summary", "summary"})
    only_as = {"mode": "standard"}  # noqa: RUF012

    effort: Effort | None = None


class ResponseBody(Body, TemplateFields):
    only_as = {**Body.only_as, "background": False, "n": 1}  # noqa: RUF012
    harmless = Body.harmless | {"max_tool_calls"}  # It limits hosted tools only.
    lacks = {  # noqa: RUF012
        "previous_response_id": _NO_STATE,
        "conversation": _NO_STATE,
        "prompt": "this server stores no prompts, so send the text in instructions",
        "background": "send stream to follow a long reply",
        "n": "a response has one reply",
        "score_options": "use /v1/chat/completions",
    }

    input: list[AnyItem] = Field(min_length=1, max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    text: TextOptions = TextOptions()
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_chat_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([])
    top_logprobs: int = 0
    echoed: Json
    """The fields that a response repeats, as they were sent."""

    @model_validator(mode="before")
    @classmethod
    def _note_what_is_echoed(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        echoed = {key: value for key in _ECHOED if (value := data.get(key)) is not None}
        if isinstance(text := data.get("input"), str):
            data = {**data, "input": [{"role": "user", "content": text}]}
        return {**data, "echoed": _ECHOED | echoed}

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def to_request(self) -> types.Request:
        if self.text.format:
            self.response_format = self.text.format
        tools = [Tool(type="function", function=function) for function in self.tools]
        max_tokens = self.max_output_tokens or self.max_tokens
        return self._to_request(
            messages=as_json(self._read_messages()),
            **tool_inputs(tools, self.tool_choice, self.parallel_tool_calls),
            **self.template_inputs(self.reasoning.effort, max_tokens),
            max_tokens=max_tokens,
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            return_log_probs=self.has_logprobs or None,
            top_logprobs=self.top_logprobs or None,
        )

    def _read_messages(self) -> list[Json]:
        """The reasoning, words and calls that follow each other are one assistant's turn."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        called: set[str] = set()
        for position, item in enumerate(self.input):
            match item:
                case ReasoningItem():
                    thought = _join(item.content or item.summary)
                    _extend_turn(messages, "reasoning", "content")["reasoning"] = thought
                case MessageItem(role="assistant"):
                    _extend_turn(messages, "content")["content"] = _join(item.content)
                case MessageItem():
                    messages.append({"role": item.role, "content": _join(item.content)})
                case CallItem():
                    called.add(item.call_id)
                    function = {"name": item.name, "arguments": item.arguments}
                    calls = _extend_turn(messages).setdefault("tool_calls", [])
                    calls.append({"id": item.call_id, "type": "function", "function": function})
                case ResultItem() if item.call_id in called:
                    result = {"tool_call_id": item.call_id, "content": _join(item.output)}
                    messages.append({"role": "tool", **result})
                case ResultItem():
                    problem = f"no earlier function_call has this id; {_NO_STATE}"
                    raise FieldError(f"input[{position}].call_id", problem)
        return messages


_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}


def _extend_turn(messages: list[Json], *free_keys: str) -> Json:
    """The last message if it is the assistant's and has none of `free_keys`, else a new one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(key in last for key in free_keys):
        messages.append({"role": "assistant"})
    return messages[-1]
