"""Deltas in OpenAI's shapes: a completion, or the chunks of one."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from jackstay.frontends.http import Json
from jackstay.frontends.openai.bodies import Body
from jackstay.frontends.openai.deltas import CallDelta, Delta, Deltas, Usage


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, deltas: Deltas) -> None:
        self._body = body
        self._deltas = deltas
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._usages: dict[int, Usage] = {}

    async def whole(self) -> Json:
        by_choice: dict[int, list[Delta]] = {}
        async with aclosing(self._deltas):
            async for deltas in self._deltas:
                self._count(deltas)
                for delta in deltas:
                    by_choice.setdefault(delta.index, []).append(delta)
        choices = [
            _choice(deltas[-1], self._whole_content(deltas))
            for _, deltas in sorted(by_choice.items())
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._usage()}

    async def chunks(self) -> AsyncGenerator[list[Json]]:
        """The chunks, grouped as they became ready."""
        head = {**self._head, "object": self.chunk_object}
        choices = self._openings()
        async with aclosing(self._deltas):
            async for deltas in self._deltas:
                self._count(deltas)
                choices += [_choice(delta, self._new_content(delta)) for delta in deltas]
                yield [{**head, "choices": [choice]} for choice in choices]
                choices = []
        if self._body.stream_options.include_usage:
            yield [{**head, "choices": [], **self._usage()}]

    @abstractmethod
    def _whole_content(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def _new_content(self, delta: Delta) -> Json: ...

    def _openings(self) -> list[Json]:
        return []

    def _count(self, deltas: list[Delta]) -> None:
        self._usages.update((delta.index, delta.usage) for delta in deltas if delta.usage)

    def _usage(self) -> Json:
        # The n choices of one prompt count it once.
        prompts = [usage for index, usage in self._usages.items() if index % self._body.n == 0]
        num_input_tokens = sum(usage.num_input_tokens for usage in prompts)
        num_output_tokens = sum(usage.num_output_tokens for usage in self._usages.values())
        usage = {
            "prompt_tokens": num_input_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_input_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.num_cached_tokens for u in prompts)},
        }
        return {"usage": usage}


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, deltas: list[Delta]) -> Json:
        return {"text": "".join(delta.text for delta in deltas), **_reasoning(deltas)}

    def _new_content(self, delta: Delta) -> Json:
        return self._whole_content([delta])


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        """OpenAI's SDK puts a stream together only if its choices first appear in order."""
        role = {"delta": {"role": "assistant"}}
        return [_choice(Delta(index), role) for index in range(self._body.n)]

    def _whole_content(self, deltas: list[Delta]) -> Json:
        text = "".join(delta.text for delta in deltas)
        message = {"role": "assistant", "content": text, "refusal": None, **_reasoning(deltas)}
        # When nothing is streamed a call comes in one delta. One that was cut is left out.
        if calls := [_tool_call(d.call) for d in deltas if d.call and d.call.is_last]:
            message.update(content=text or None, tool_calls=calls)
        return {"message": message}

    def _new_content(self, delta: Delta) -> Json:
        new = _reasoning([delta])
        if delta.text:
            new["content"] = delta.text
        if call := delta.call:
            more = (
                _tool_call(call) if call.is_first else {"function": {"arguments": call.arguments}}
            )
            new["tool_calls"] = [{"index": call.position, **more}]
        return {"delta": new}


def _choice(last: Delta, content: Json) -> Json:
    return {"index": last.index, **content, "logprobs": None, "finish_reason": last.finish_reason}


def _reasoning(deltas: list[Delta]) -> Json:
    """Under vLLM's name and under SGLang's."""
    reasoning = "".join(delta.reasoning for delta in deltas)
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}


def _tool_call(call: CallDelta) -> Json:
    # Mistral's chat templates refuse any id but nine letters and digits.
    id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": id_, "type": "function", "function": function}
