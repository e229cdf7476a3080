"""The reply of /v1/responses: a stream of events, of which the last holds the whole response."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import ClassVar

from jackstay.errors import JackstayError
from jackstay.frontends.http import Json
from jackstay.frontends.openai.fields import error_object
from jackstay.frontends.openai.replies import spell_logprobs
from jackstay.frontends.openai.responses.body import ResponseBody
from jackstay.frontends.openai.responses.items import (
    Call,
    Item,
    Message,
    Reasoning,
    make_event,
    make_id,
)
from jackstay.frontends.openai.streams import Outputs
from jackstay.types import Output, QuoteSpan


class ResponseReply:
    names_events: ClassVar[bool] = True

    def __init__(self, body: ResponseBody, model: str, outputs: Outputs) -> None:
        self._body = body
        self._outputs = outputs
        self._numbers = count()
        self._head = {
            "id": make_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            **body.echoed,
        }
        self._finished: list[Json] = []
        self._open: Item | None = None

    async def whole(self) -> Json:
        async with aclosing(self.events()) as groups:
            *_, last = [events async for events in groups]
        return last[-1]["response"]

    async def events(self) -> AsyncGenerator[list[Json]]:
        started: Json = {**self._head, "status": "in_progress", "output": [], "usage": None}
        events = [make_event(kind, response=started) for kind in ("created", "in_progress")]
        async with aclosing(self._outputs):
            async for outputs in self._outputs:
                for output in outputs:
                    events += self._read(output)
                yield [{**event, "sequence_number": next(self._numbers)} for event in events]
                events = []

    def error_event(self, error: JackstayError) -> Json:
        """OpenAI's SDK raises an event that has an `error`. Its types want the fields beside it."""
        wrapped = error_object(error)
        return (
            wrapped | wrapped["error"] | {"type": "error", "sequence_number": next(self._numbers)}
        )

    def _read(self, output: Output) -> Iterator[Json]:
        if output.reasoning_output and self._body.include_reasoning:
            if not isinstance(self._open, Reasoning):
                yield from self._begin(Reasoning())
            yield self._add(output.reasoning_output)
        if output.text_output or output.logprobs:
            if not isinstance(self._open, Message):
                yield from self._begin(Message())
            yield self._add(output.text_output, spell_logprobs(output.logprobs, self._body))
        self._add_quotes(output.quotes)
        for piece in output.tool_calls:
            if not isinstance(self._open, Call):
                yield from self._begin(Call(piece))
            yield self._add(piece["arguments"])
            self._add_quotes(piece.get("quotes", []))
            if piece["is_complete"]:
                yield from self._close("completed")
        if output.finish_reason:
            yield from self._finish(output)

    def _begin(self, item: Item) -> Iterator[Json]:
        yield from self._close("completed")
        self._open, item.index = item, len(self._finished)
        yield from item.begin()

    def _add(self, text: str, logprobs: list[Json] | None = None) -> Json:
        assert self._open
        return self._open.add(text, logprobs or [])

    def _add_quotes(self, quotes: list[QuoteSpan]) -> None:
        if self._open:
            self._open.quotes += quotes

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            self._open = None
            yield from item.end(status)
            self._finished.append(item.spell(status))

    def _finish(self, output: Output) -> Iterator[Json]:
        is_cut = output.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        has_answer = any(item["type"] != "reasoning" for item in self._finished)
        if not is_cut and not has_answer and not isinstance(self._open, Message):
            yield from self._begin(Message())  # Clients expect a message, even an empty one.
        yield from self._close(status)
        usage = {
            "input_tokens": output.num_input_tokens,
            "input_tokens_details": {
                "cached_tokens": output.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": output.num_reasoning_tokens},
            "total_tokens": output.num_input_tokens + output.num_output_tokens,
        }
        response = {**self._head, "status": status, "output": self._finished, "usage": usage}
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield make_event(status, response=response)
