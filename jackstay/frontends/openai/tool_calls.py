"""Tool calls whose arguments fit their schema, on any model and any backend.

A reply is written in steps. Each is one Triton request that goes on from the text so far, which
the prefix cache holds:

    free text             until the model opens a call, in whichever way it was trained to
    {"function": "…",     a choice among the functions
    "arguments": {…}}     that function's own schema
    free text again       in case the model opens another call
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from jackstay import types
from jackstay.client.transports import Transport
from jackstay.errors import GuideError
from jackstay.frontends.openai.bodies import THINKING_END, ChatBody
from jackstay.frontends.openai.call_opening import Opening, OpeningScanner
from jackstay.frontends.openai.deltas import CallDelta, Delta, Deltas, Usage
from jackstay.frontends.openai.fields import FieldError, as_json
from jackstay.frontends.openai.messages import Function
from jackstay.frontends.openai.spellings import WireGuide
from jackstay.guides import Guide
from jackstay.guides.limits import OutOfTimeError, time_limit

MAX_CALLS = 16

_SCHEMA_CHECK_S = 0.5
_GUIDE_INPUTS = ("guided_decoding_guide_type", "guided_decoding_guide", "allow_truncation")
_GUIDE_OPTIONS = ("extra_properties", "grammar_engine", "describe_guide")
_LOOKAHEAD_CHARS = 24
"""How far unseen text is followed in case it opens a call: enough for a closing marker."""


@dataclass(frozen=True)
class Toolbox:
    """The calls that a request allows."""

    functions: dict[str, Function]
    must_call: bool
    max_calls: int

    @classmethod
    def of(cls, body: ChatBody) -> Self | None:
        functions = {tool.function.name: tool.function for tool in body.tools}
        if len(functions) < len(body.tools):
            raise FieldError("tools", "two functions have the same name")
        choice, mode, names = body.tool_choice, body.tool_choice.type, list(functions)
        if mode == "none" or (mode == "auto" and not functions):
            return None
        if not functions:
            raise FieldError("tool_choice", "asks for a call, but the request has no tools")
        if choice.function:
            names = [choice.function.name]
        if allowed := choice.allowed_tools:
            mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
        for name in names:
            if name not in functions:
                raise FieldError("tool_choice", f"tools has no function named {name!r}")
        return cls(
            {name: functions[name] for name in names},
            must_call=mode != "auto",
            max_calls=MAX_CALLS if body.parallel_tool_calls and mode != "function" else 1,
        )

    def check_schemas(self) -> None:
        """Blocks. Refuse a malformed schema now, not on the day when its function is called."""
        with time_limit(_SCHEMA_CHECK_S):
            for name, function in self.functions.items():
                try:
                    Guide.json_schema(function.arguments_guide().source)
                except OutOfTimeError:
                    return  # Left to Triton, which reads heavy guides in a worker.
                except GuideError as error:
                    raise GuideError(f"tools: the parameters of {name}: {error}") from None


class ToolTurn:
    """One choice of a reply that may call tools."""

    def __init__(
        self, transport: Transport, request: types.Request, toolbox: Toolbox, index: int
    ) -> None:
        self._transport = transport
        self._request = request
        self._toolbox = toolbox
        self._index = index
        self._written = request.reply_prefix or ""
        self._opening: Opening | None = None
        self._calls: list[tuple[str, str]] = []
        self._usage: Usage | None = None
        self._is_cut = False

    async def deltas(self) -> Deltas:
        async with aclosing(self._begin()) as beginning:
            async for delta in beginning:
                yield [delta]
        while self._opening and not self._is_cut:
            opening, self._opening = self._opening, None
            async with aclosing(self._call(opening)) as call:
                async for delta in call:
                    yield [delta]
        reason = "length" if self._is_cut else "tool_calls" if self._calls else "stop"
        yield [Delta(self._index, finish_reason=reason, usage=self._usage)]

    async def _begin(self) -> AsyncGenerator[Delta]:
        """Whatever comes before the first call: thinking, and words."""
        request, must_call = self._request, self._toolbox.must_call
        guide_type, guide = request.guided_decoding_guide_type, request.guided_decoding_guide
        if not must_call or request.thinking_end or request.thinking_budget:
            # Words that no guide shaped may not be shown where the request has one.
            is_shown = not must_call and not guide_type
            async with aclosing(self._write_freely(is_shown)) as words:
                async for delta in words:
                    yield delta
        if must_call:
            self._opening = self._opening or Opening()
        elif guide_type and guide is not None and not self._opening and not self._is_cut:
            async with aclosing(self._step(WireGuide(guide_type, guide))) as pieces:
                async for piece in pieces:
                    yield Delta(self._index, piece.text_output)

    async def _write_freely(self, is_shown: bool) -> AsyncGenerator[Delta]:
        scanner = OpeningScanner(self._toolbox.functions)
        thinking, words, num_spent = "", "", self._num_spent
        async with aclosing(self._step(None)) as pieces:
            async for piece in pieces:
                text = scanner.feed(piece.text_output, is_last=bool(piece.finish_reason))
                thinking += piece.reasoning_output
                words += text
                yield Delta(self._index, text if is_shown else "", piece.reasoning_output)
                if scanner.opening or (not is_shown and len(words) > _LOOKAHEAD_CHARS):
                    break
        self._opening = scanner.opening
        if thinking:
            end = self._request.thinking_end or THINKING_END
            start = "<think>\n" if end == THINKING_END else ""
            self._written = f"{start}{thinking}{end}\n\n{self._written}"
        elif self._usage and not is_shown:  # Words that nobody sees cost none of `max_tokens`.
            self._usage = self._usage._replace(num_output_tokens=num_spent)
            self._is_cut = False
        if self._opening and words:
            self._written += f"{words}\n"

    async def _call(self, opening: Opening) -> AsyncGenerator[Delta]:
        # The form that goes with a trained marker, or else the one that `tool_prompt` teaches.
        self._written += f'{opening.marker}\n{{"name": "' if opening.marker else '{"function": "'
        name = opening.name or await self._choose_function()
        if name is None:
            return
        # No space after the colon: as a token of its own, it is one that models have rarely seen.
        self._written += f'{name}", "arguments":'
        # A weak model repeats itself, so a further call is held until it is known to be new.
        is_streamed = bool(self._request.stream) and not self._calls
        position, arguments, is_first = len(self._calls), "", True
        async with aclosing(self._step(self._toolbox.functions[name].arguments_guide())) as pieces:
            async for piece in pieces:
                arguments += piece.text_output
                is_last = piece.finish_reason == "stop"
                if is_streamed or (is_last and (name, arguments) not in self._calls):
                    new = piece.text_output if is_streamed else arguments
                    yield Delta(self._index, call=CallDelta(position, name, new, is_first, is_last))
                    is_first = False
        if not self._is_cut and (name, arguments) not in self._calls:
            self._calls.append((name, arguments))
            self._written += f"{arguments}}}"
            if len(self._calls) < self._toolbox.max_calls:
                async for _ in self._write_freely(is_shown=False):
                    pass

    async def _choose_function(self) -> str | None:
        """None if `max_tokens` ran out first."""
        options = {f'{name}",': name for name in self._toolbox.functions}
        if len(options) == 1:
            return options.popitem()[1]
        pieces = self._step(WireGuide("choice", as_json(list(options))))
        chosen = "".join([piece.text_output async for piece in pieces])
        return None if self._is_cut else options[chosen]

    @property
    def _num_spent(self) -> int:
        return self._usage.num_output_tokens if self._usage else 0

    async def _step(self, guide: WireGuide | None) -> AsyncGenerator[types.Output]:
        """Go on from what is written, within what is left of `max_tokens`."""
        before, num_spent = self._usage, self._num_spent
        limit, seed = self._request.max_tokens, self._request.sampling.get("seed")
        if limit is not None and num_spent >= limit:
            self._is_cut = True
            return
        inputs: dict[str, object] = {
            "reply_prefix": self._written or None,
            "max_tokens": limit and limit - num_spent,
            "num_return_sequences": None,
            "seed": None if seed is None else (seed + self._index) % 2**64,
        }
        if before or guide:
            inputs["min_tokens"] = None
            if self._request.thinking_budget != 0:
                inputs.update(thinking_end=None, thinking_budget=None)
        if guide:
            inputs.update(guide.as_inputs(), allow_truncation=True, stop_words=None)
        else:
            inputs.update(dict.fromkeys(_GUIDE_INPUTS + _GUIDE_OPTIONS), stream=True)
        request = self._request.model_copy(update=inputs)
        async with aclosing(self._transport.send(request)) as responses:
            async for pieces in responses:
                for piece in pieces:
                    prompt = before or piece
                    self._usage = Usage(
                        prompt.num_input_tokens,
                        prompt.num_cached_tokens,
                        num_spent + piece.num_output_tokens,
                    )
                    self._is_cut = piece.finish_reason == "length"
                    yield piece
