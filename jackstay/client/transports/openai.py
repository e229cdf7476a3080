"""Any OpenAI-compatible server. One may ignore a guide, so the final check runs on this side."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import lru_cache
from typing import Any

from jackstay import errors
from jackstay.client.transports import dialects
from jackstay.client.transports.base import RemoteTransport
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.http import HttpSession
from jackstay.guides import Guide
from jackstay.types import CallPiece, Output, Request

# A guide keeps its validator, which is slow to build.
_guide_from_wire = lru_cache(maxsize=64)(Guide.from_wire)


class OpenAICompatible(RemoteTransport):
    def __init__(self, endpoint: Endpoint, model: str | None) -> None:
        super().__init__(endpoint)
        self._session = HttpSession(endpoint)
        self._model = model
        self._dialect: dialects.Dialect | None = None

    async def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        guide = _read_guide(request)
        dialect = await self._find_dialect()
        with self._reading_json():
            body = dialect.write_body(request, guide) | {"model": self._model}
            path = "/completions" if request.messages is None else "/chat/completions"
            reply = _Reply()
            async with aclosing(self._session.post(path, body)) as events:
                async for event in events:
                    if outputs := reply.read(event):
                        yield outputs
        for output in reply.last_outputs:
            _check(output, "".join(reply.texts[output.sequence_index]), guide, request)
        if reply.last_outputs:
            yield reply.counted_last_outputs()

    async def takes(self, input_name: str) -> bool:
        return input_name in (await self._find_dialect()).names

    async def is_ready(self) -> bool:
        try:
            await self._session.get("/models")
        except errors.JackstayError:
            return False
        return True

    async def aclose(self) -> None:
        await self._session.aclose()

    @contextmanager
    def _reading_json(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, AttributeError) as error:
            message = f"{self.endpoint.url} does not answer as OpenAI's API does: {error!r}"
            raise errors.ServerError(message) from error

    async def _find_dialect(self) -> dialects.Dialect:
        with self._reading_json():
            self._dialect = self._dialect or await self._discover()
        return self._dialect

    async def _discover(self) -> dialects.Dialect:
        """Learn from the list of models which server this is, and which model to name."""
        try:
            cards = (await self._session.get("/models"))["data"]
        except errors.ServerError:
            if self._model is None:
                raise
            cards = []
        owners = {card["id"]: card.get("owned_by") for card in cards}
        if self._model is None and len(owners) != 1:
            listed = ", ".join(owners) or "none"
            raise errors.RequestError(f"name a model; {self.endpoint.url} lists: {listed}")
        self._model = self._model or next(iter(owners))
        owner = owners.get(self._model) or next(iter(owners.values()), None)
        return dialects.BY_OWNER.get(owner or "", dialects.UNKNOWN)


class _Reply:
    """Holds back each sequence's last output, until its text is checked and the usage is known."""

    def __init__(self) -> None:
        self.texts: dict[int, list[str]] = defaultdict(list)
        self.last_outputs: list[Output] = []
        self._calls: dict[int, dict[int, CallPiece]] = defaultdict(dict)
        self._usage: dict[str, Any] = {}

    def read(self, event: dict[str, Any]) -> list[Output]:
        """The outputs of an event that may go on at once."""
        self._usage = event.get("usage") or self._usage
        early = []
        for choice in event.get("choices") or ():
            output = _read_choice(choice)
            self.texts[output.sequence_index].append(output.text_output)
            calls = self._calls[output.sequence_index]
            _gather_calls(choice.get("delta") or choice.get("message") or {}, calls)
            if output.finish_reason:
                output.tool_calls = list(calls.values())
                self.last_outputs.append(output)
            elif output.has_news:
                early.append(output)
        return early

    def counted_last_outputs(self) -> list[Output]:
        """The API counts the output of all sequences together, so the first gets that count."""
        details = self._usage.get("prompt_tokens_details") or {}
        for output in self.last_outputs:
            output.num_input_tokens = self._usage.get("prompt_tokens") or 0
            output.num_cached_tokens = details.get("cached_tokens") or 0
        self.last_outputs[0].num_output_tokens = self._usage.get("completion_tokens") or 0
        return self.last_outputs


def _read_choice(choice: dict[str, Any]) -> Output:
    message = choice.get("delta") or choice.get("message") or {}
    reason: Any = choice.get("finish_reason") or ""
    if reason == "tool_calls":
        reason = "stop"
    if reason == "abort":
        raise errors.UnavailableError("the server abandoned the request")
    if reason not in ("", "stop", "length"):
        raise errors.ServerError(f"the server ended the reply with finish_reason {reason!r}")
    text = choice.get("text") or message.get("content") or ""
    logprobs = choice.get("logprobs") or {}
    return Output(
        text_output=text.encode(errors="replace").decode(),  # JSON can spell half a character.
        reasoning_output=message.get("reasoning") or message.get("reasoning_content") or "",
        finish_reason=reason,
        sequence_index=choice.get("index") or 0,
        logprobs=logprobs.get("details") or [],
        quotes=choice.get("quotes") or [],
        cum_log_probs=logprobs.get("cum_logprob") or 0.0,
    )


def _gather_calls(message: dict[str, Any], calls: dict[int, CallPiece]) -> None:
    for position, piece in enumerate(message.get("tool_calls") or ()):
        index, function = piece.get("index", position), piece.get("function") or {}
        new = CallPiece(index=index, id="", name="", arguments="", is_complete=True)
        call = calls.setdefault(index, new)
        call["id"] = call["id"] or piece.get("id") or f"call{index:05d}"
        call["name"] += function.get("name") or ""
        call["arguments"] += function.get("arguments") or ""
        if piece.get("quotes"):
            call["quotes"] = piece["quotes"]


def _check(last: Output, text: str, guide: Guide | None, request: Request) -> None:
    """The final check of a sequence: of its calls if it has any, and else of its text."""
    if last.finish_reason == "length":
        has_guide = guide or last.tool_calls or request.tool_choice == "required"
        if has_guide and not request.allow_truncation:
            raise errors.TruncatedError("max_tokens cut the reply short of its guide's end", text)
    elif last.tool_calls:
        functions = (tool["function"] for tool in json.loads(request.tools or "[]"))
        schemas = {one["name"]: one.get("parameters") or {} for one in functions}
        for call in last.tool_calls:
            if call["name"] not in (request.allowed_tools or schemas):
                raise errors.CheckFailedError(
                    f"the server called the unknown tool {call['name']!r}"
                )
            call["arguments"] = call["arguments"] or "{}"
            schema = json.dumps({"type": "object", **schemas[call["name"]]})
            _guide_from_wire("json_schema", schema).check(call["arguments"])
    elif request.tool_choice == "required":
        raise errors.CheckFailedError("the server made no tool call, though one was required")
    elif guide:
        guide.check(text)


def _read_guide(request: Request) -> Guide | None:
    kind, source = request.guided_decoding_guide_type, request.guided_decoding_guide
    if not kind and not source:
        return None
    return _guide_from_wire(kind or "", source, bool(request.extra_properties))
