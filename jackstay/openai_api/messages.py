"""OpenAI's chat messages and tools, read into the form that chat templates expect."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from jackstay.openai_api.fields import FieldError, Fields, as_json
from jackstay.openai_api.spellings import WireGuide


class TextPart(Fields):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    harmless = frozenset({"parsed_arguments"})

    name: str
    arguments: Any = None

    def for_template(self) -> dict[str, Any]:
        """Templates take arguments as an object. Another model's broken JSON stays text."""
        try:
            return {"name": self.name, "arguments": from_json(self.arguments or "{}")}
        except (TypeError, ValueError):
            return {"name": self.name, "arguments": self.arguments}


class ToolCall(Fields):
    harmless = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def _text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Fields):
    # A reply is usually sent back just as the SDK returned it.
    harmless = frozenset(
        {"annotations", "parsed", "reasoning", "reasoning_content", "provider_specific_fields"}
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_text_as_parts)] | None = None
    name: str | None = None
    refusal: str | None = None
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
    turns = []
    called: dict[str, str] = {}
    for position, message in enumerate(messages):
        turn: dict[str, Any] = {
            "role": "system" if message.role == "developer" else message.role,
            "content": "\n".join(part.text for part in message.content or [])
            or (message.refusal or ""),
        }
        if message.name:
            turn["name"] = message.name
        if message.tool_calls:
            called.update({call.id: call.function.name for call in message.tool_calls})
            turn["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_template()}
                for call in message.tool_calls
            ]
        if message.tool_call_id is not None:
            if message.tool_call_id not in called:
                field = f"messages[{position}].tool_call_id"
                raise FieldError(field, "no earlier assistant message has a tool call with this id")
            turn.update(tool_call_id=message.tool_call_id, name=called[message.tool_call_id])
        turns.append(turn)
    return turns


FUNCTION_NAME = r"[\w.:/-]{1,128}"


class FunctionName(Fields):
    name: str = Field(pattern=f"^{FUNCTION_NAME}$")


class Function(FunctionName):
    harmless = frozenset({"strict"})  # Every call is strict.

    description: str | None = None
    parameters: dict[str, Any] | None = None

    def arguments_guide(self) -> WireGuide:
        schema = self.parameters or {"properties": {}, "additionalProperties": False}
        return WireGuide("json_schema", as_json({"type": "object", **schema}))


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
