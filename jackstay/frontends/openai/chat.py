"""/v1/chat/completions."""

from typing import Any, Literal

from pydantic import Field

from jackstay import types
from jackstay.frontends.http import Json
from jackstay.frontends.openai.bodies import Body
from jackstay.frontends.openai.fields import FieldError, Fields, as_json
from jackstay.frontends.openai.messages import Message, Tool, ToolChoice, for_template, tool_inputs
from jackstay.frontends.openai.replies import ChoicesReply, spell_logprobs, spell_quotes
from jackstay.frontends.openai.streams import Outputs

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_THINKING_END = "</think>"
_THINKING_BUDGETS = {
    "none": 0,
    "minimal": 64,
    "low": 256,
    "medium": 1024,
    "high": 4096,
    "xhigh": 16384,
    "max": 65536,
}


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] = Field({})
    documents: list[dict[str, str]] | None = None

    def template_inputs(self, effort: Effort | None, max_tokens: int | None) -> Json:
        """The template's variables, and the thinking that they or `effort` ask for."""
        named = {"documents": self.documents, "reasoning_effort": effort}
        variables = {
            key: v for key, v in (named | self.chat_template_kwargs).items() if v is not None
        }
        inputs: Json = {"chat_template_kwargs": as_json(variables)} if variables else {}
        # DeepSeek's templates call the switch `thinking`.
        is_enabled = variables.get("enable_thinking", variables.get("thinking"))
        if is_enabled is False:
            inputs["thinking_budget"] = 0
        elif effort:
            budget = _THINKING_BUDGETS[effort]
            inputs["thinking_budget"] = min(budget, max_tokens // 2) if max_tokens else budget
        elif is_enabled:
            inputs["thinking_end"] = _THINKING_END
        return inputs


class ConversationFields(TemplateFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def message_inputs(self) -> Json:
        turns = for_template(self.messages)
        if not self.continue_final_message:
            if not self.add_generation_prompt:
                raise FieldError("add_generation_prompt", "false needs continue_final_message")
            return {"messages": as_json(turns)}
        *earlier, last = turns
        if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
            problem = "needs messages that end in an assistant's text, after some other message"
            raise FieldError("continue_final_message", problem)
        return {"messages": as_json(earlier), "reply_prefix": last["content"]}


class ChatBody(Body, ConversationFields):
    only_as = {**Body.only_as, "add_special_tokens": False}  # noqa: RUF012
    lacks = {"functions": "send tools", "function_call": "send tool_choice"}  # noqa: RUF012

    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def to_request(self) -> types.Request:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self._to_request(
            **self.message_inputs(),
            **tool_inputs(self.tools, self.tool_choice, self.parallel_tool_calls),
            **self.template_inputs(self.reasoning_effort, max_tokens),
            return_log_probs=self.logprobs or None,
            top_logprobs=self.top_logprobs or None,
        )


class ChatReply(ChoicesReply[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, outputs: Outputs) -> None:
        super().__init__(body, model, outputs)
        self._announced_calls: set[str] = set()
        self._calling_choices: set[int] = set()

    def _openings(self) -> list[Json]:
        """OpenAI's SDK puts a stream together only if its choices first appear in order."""
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self.body.num_choices)]

    def _whole_choice(self, output: types.Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text_output, "refusal": None}
        if output.tool_calls:
            calls = [_spell_call(call) for call in output.tool_calls]
            message |= {"content": output.text_output or None, "tool_calls": calls}
        return {"message": message | self._reasoning(output), **self._rest(output)}

    def _streamed_choice(self, output: types.Output) -> Json:
        delta = self._reasoning(output)
        if output.text_output:
            delta["content"] = output.text_output
        if output.tool_calls:
            delta["tool_calls"] = self._spell_new_calls(output.tool_calls)
        return {"delta": delta, **self._rest(output)}

    def _spell_new_calls(self, pieces: list[types.CallPiece]) -> list[Json]:
        """One entry for each call. Only a call's first has its id and name."""
        entries: dict[int, Json] = {}
        for piece in pieces:
            if entry := entries.get(piece["index"]):
                entry["function"]["arguments"] += piece["arguments"]
            else:
                more = {"function": {"arguments": piece["arguments"]}}
                entry = more if piece["id"] in self._announced_calls else _spell_call(piece)
                entries[piece["index"]] = {"index": piece["index"], **entry}
                self._announced_calls.add(piece["id"])
            entries[piece["index"]] |= spell_quotes(piece.get("quotes"))
        return list(entries.values())

    def _rest(self, output: types.Output) -> Json:
        if output.tool_calls:
            self._calling_choices.add(output.sequence_index)
        reason: str | None = output.finish_reason or None
        if reason == "stop" and output.sequence_index in self._calling_choices:
            reason = "tool_calls"
        logprobs = None
        if self.body.logprobs or self.body.score_options:
            content = spell_logprobs(output.logprobs, self.body)
            logprobs = {"content": content, **self._extra_logprobs(output)}
        return {"logprobs": logprobs, "finish_reason": reason, **spell_quotes(output.quotes)}


def _spell_call(call: types.CallPiece) -> Json:
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {
        "id": call["id"],
        "type": "function",
        "function": function,
        **spell_quotes(call.get("quotes")),
    }
