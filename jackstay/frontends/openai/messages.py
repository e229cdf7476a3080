"""OpenAI's chat messages and tools, read into the form that chat templates expect."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jackstay.frontends.openai.fields import FieldError, Fields, JsonText, as_json
from jackstay.types import FUNCTION_NAME


class TextPart(Fields):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    harmless = frozenset({"parsed_arguments"})

    name: str
    arguments: JsonText = "{}"


class ToolCall(Fields):
    harmless = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def _text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Fields):
    # A reply is usually sent back just as the SDK returned it.
    harmless = frozenset({"annotations", "parsed", "provider_specific_fields"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_text_as_parts)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message has tool_calls")
        if (self.tool_call_id is None) == (self.role == "tool"):
            raise ValueError("a tool message, and no other, needs a tool_call_id")
        return self


def for_template(messages: list[Message]) -> list[dict[str, Any]]:
    """Each with its content as one text."""
    turns = []
    called: set[str] = set()
    for position, message in enumerate(messages):
        turn = message.model_dump(exclude_none=True, exclude={"content", "refusal"})
        turn["content"] = "\n".join(part.text for part in message.content or [])
        turn["content"] += message.refusal or ""
        called.update(call.id for call in message.tool_calls or [])
        if message.tool_call_id is not None and message.tool_call_id not in called:
            field = f"messages[{position}].tool_call_id"
            raise FieldError(field, "no earlier assistant message has a tool call with this id")
        turns.append(turn)
    return turns


class FunctionName(Fields):
    name: str = Field(pattern=f"^{FUNCTION_NAME}$")


class Function(FunctionName):
    harmless = frozenset({"strict"})  # Every call is strict.

    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Fields):
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1)


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _word_as_type(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @model_validator(mode="after")
    def _has_what_its_type_names(self) -> Self:
        for key in ("function", "allowed_tools"):
            if (self.type == key) != (key in self.model_fields_set):
                raise ValueError(f"type {key!r} and the field {key!r} go together")
        return self


def tool_inputs(tools: list[Tool], choice: ToolChoice, is_parallel: bool) -> dict[str, Any]:
    """The inputs of the core that OpenAI's `tools` and `tool_choice` mean."""
    names = {tool.function.name for tool in tools}
    if len(names) < len(tools):
        raise FieldError("tools", "two functions have the same name")
    if choice.type == "none" or (choice.type == "auto" and not tools):
        return {}
    if not tools:
        raise FieldError("tool_choice", "asks for a call, but the request has no tools")
    mode, allowed = choice.type, []
    if choice.function:
        mode, allowed, is_parallel = "required", [choice.function.name], False
    if choice.allowed_tools:
        mode = choice.allowed_tools.mode
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
    if unknown := set(allowed) - names:
        raise FieldError("tool_choice", f"tools has no function named {min(unknown)!r}")
    return {
        "tools": as_json([tool.model_dump(exclude_none=True) for tool in tools]),
        "tool_choice": mode,
        "allowed_tools": allowed or None,
        "parallel_tool_calls": is_parallel,
        "allow_truncation": True,
    }
