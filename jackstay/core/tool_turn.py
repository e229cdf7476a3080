"""An assistant's turn that may call tools, written as jobs that extend one sequence:

free text     until the model opens a call; under "required", a choice among the functions
arguments     under the function's schema
free text     for as long as it may open another call
"""

import json
import secrets
import string
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from jackstay.core.attempt import Emit
from jackstay.core.chat.call_format import ArgumentSyntax
from jackstay.core.detokenizer import Detokenizer, Piece
from jackstay.core.runtime import TokenLogprob
from jackstay.core.sequence import Sequence
from jackstay.core.tools.casting import cast_arguments
from jackstay.core.tools.opening import OpeningScanner
from jackstay.core.tools.toolbox import Toolbox
from jackstay.errors import TruncatedError
from jackstay.guides import Guide
from jackstay.guides.compiled import CompiledGuide
from jackstay.types import CallPiece, FinishReason, QuoteSpan

Write = Callable[[Sequence, CompiledGuide | None, Emit], Awaitable[FinishReason]]
"""Extends a sequence by a text that satisfies a guide."""

# Beside a guide, how many characters of words are followed in case they lead up to a call.
_MAX_PREAMBLE_CHARS = 160
_ASK_FOR_JSON = "\n\nThe arguments as JSON:"
_ID_CHARACTERS = string.ascii_letters + string.digits


class _Cut(Exception):
    """The budget ran out inside a call."""


class ToolTurn:
    def __init__(self, sequence: Sequence, toolbox: Toolbox, write: Write) -> None:
        self._sequence = sequence
        self._prepared = sequence.prepared
        self._toolbox = toolbox
        self._format = toolbox.call_format
        self._write = write
        self._calls: list[tuple[str, str]] = []
        self._may_call_again = True

    async def run(self) -> FinishReason:
        sequence, guide, name = self._sequence, self._prepared.guide, None
        if not self._toolbox.must_call:
            name, reason = await self._write_words(is_shown=guide is None)
            if name is None:
                return await self._write(sequence, guide, sequence.emit) if guide else reason
        # What ends or lengthens the words must not reach into a call.
        sequence.prepared = replace(
            self._prepared,
            stop_words=(),
            end_token_ids=sequence.services.tokenizer.end_token_ids,
            sampling=self._prepared.sampling | {"min_tokens": 0},
        )
        try:
            name = name or await self._choose_function()
            while name:
                await self._call(name)
                name = await self._find_next_call() if self._may_call_again else None
        except _Cut:
            if not self._prepared.request.allow_truncation:
                raise TruncatedError(
                    f"The reply reached `max_tokens` ({self._prepared.max_tokens}) inside a tool "
                    "call. Raise `max_tokens`."
                ) from None
            return "length"
        return "stop"

    async def _write_words(self, is_shown: bool) -> tuple[str | None, FinishReason]:
        """Returns the function whose call ends the words, if any, and why else they ended."""
        sequence, prefix = self._sequence, self._prepared.request.reply_prefix or ""
        scanner = OpeningScanner(self._toolbox.openings, prefix)
        # SentencePiece begins a turn with a space that is no part of what the model says.
        skip = " " if sequence.services.tokenizer.adds_leading_space and not prefix else ""
        markers, request = self._format.markers, self._prepared.request
        stop_words = self._prepared.stop_words if is_shown else ()
        keeps_stop = bool(request.include_stop_str_in_output)
        written = Detokenizer(markers.token_bytes, stop_words, skip, keeps_stop=keeps_stop)
        show = markers.spell if request.skip_special_tokens is False else markers.remove
        shown, unseen = _Words(sequence, markers.token_bytes), ""
        async with aclosing(self._generate(written)) as pieces:
            async for piece in pieces:
                words = scanner.feed(piece.text, is_last=written.finish_reason is not None)
                if is_shown:
                    shown.emit(piece, words, show(words))
                else:
                    unseen += words
                if len(unseen) > _MAX_PREAMBLE_CHARS or unseen.lstrip().startswith("{"):
                    break  # This is an answer, which is written afresh under its guide.
                if scanner.opening:
                    self._keep(scanner.opening.text)
                    return scanner.opening.name, "stop"
        if is_shown:
            sequence.keep(written)
        return None, written.finish_reason or "stop"

    async def _choose_function(self) -> str:
        before, names = self._format.before_name, list(self._toolbox.schemas)
        # A space before the arguments would be a token of its own, which models have rarely seen.
        after = self._format.after_name.rstrip(" ")
        if len(names) == 1:
            self._append(before + names[0] + after)
            return names[0]
        # With the punctuation that follows it, "get" can be told from the start of "get_all".
        ending = after[: len(after) - len(after.lstrip('",:>\n'))]
        self._append(before)
        options = json.dumps([name + ending for name in names])
        chosen = await self._write_guided(Guide.from_wire("choice", options))
        self._append(after.removeprefix(ending))
        return chosen.text.removesuffix(ending)

    async def _call(self, name: str) -> None:
        id_ = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9))
        call = CallPiece(index=len(self._calls), id=id_, name=name, arguments="", is_complete=False)
        # A weak model repeats itself, so a further call is held until it is known to be new.
        is_streamed = bool(self._prepared.request.stream) and not self._calls
        num_sent = 0

        def stream(text: str) -> None:
            nonlocal num_sent
            num_sent += len(text)
            self._send({**call, "arguments": text})

        syntax = self._format.syntax
        written = await self._write_in_syntax(name, syntax) if syntax else None
        if written is None:
            on_text = stream if is_streamed else None
            written = await self._write_guided(self._toolbox.guides[name], on_text)
        arguments = written.text
        if (name, arguments) in self._calls:
            self._may_call_again = False
            return
        if written.quotes:
            call["quotes"] = list(written.quotes)
        self._send({**call, "arguments": arguments[num_sent:], "is_complete": True})
        self._calls.append((name, arguments))
        self._may_call_again &= len(self._calls) < self._toolbox.max_calls

    async def _write_in_syntax(self, name: str, syntax: ArgumentSyntax) -> Piece | None:
        """Arguments that are no JSON are written freely, and then checked against the schema.

        Returns them as JSON, or None after asking the model to write them as JSON itself.
        """
        schema, services = self._toolbox.schemas[name], self._sequence.services
        written, text, found = Detokenizer(self._format.markers.token_bytes), "", None
        async with aclosing(self._generate(written)) as pieces:
            async for piece in pieces:
                text += piece.text
                if not syntax.may_begin(text):
                    text = ""
                    break
                if syntax.may_end_in(piece.text) and (found := syntax.read(text)):
                    break
        if not found and text and written.finish_reason == "length":
            self._sequence.keep(written)
            raise _Cut
        self._keep(text[: found[1]] if found else text)
        if found:
            guide = await self._compile(self._toolbox.guides[name])
            arguments = json.dumps(cast_arguments(found[0], schema), ensure_ascii=False)
            guiding, share = services.guiding, self._prepared.share
            if not await guiding.find_fault(guide, arguments, share):
                return Piece(arguments, quotes=await guiding.find_quotes(guide, arguments, share))
            services.metrics.failed_checks += 1
        self._append(_ASK_FOR_JSON)
        self._may_call_again = False
        return None

    async def _find_next_call(self) -> str | None:
        """Text that opens no further call is dropped, and costs none of the budget."""
        if not (pattern := self._toolbox.openings.later):
            return None
        written, text = Detokenizer(self._format.markers.token_bytes), ""
        async with aclosing(self._generate(written)) as pieces:
            async for piece in pieces:
                text += piece.text
                if match := pattern.match(text):
                    self._keep(match[0])
                    return match["name"]
                if not pattern.match(text, partial=True):
                    break
        self._sequence.keep_tokens([])
        return None

    async def _write_guided(
        self, guide: Guide, on_text: Callable[[str], None] | None = None
    ) -> Piece:
        texts: list[str] = []
        quotes: list[QuoteSpan] = []

        def take(piece: Piece) -> None:
            texts.append(piece.text)
            quotes.extend(piece.quotes)
            if on_text and piece.text:
                on_text(piece.text)

        if await self._write(self._sequence, await self._compile(guide), take) == "length":
            raise _Cut
        return Piece("".join(texts), quotes=quotes)

    async def _compile(self, guide: Guide) -> CompiledGuide:
        guiding = self._sequence.services.guiding
        return await guiding.compile_for(self._prepared.request, guide, self._prepared.share)

    async def _generate(self, written: Detokenizer) -> AsyncGenerator[Piece, None]:
        """Free text, which joins the sequence only as far as the caller keeps it."""
        job = self._sequence.make_job(stream=True)
        if not job.max_tokens:
            written.finish_reason = "length"
            return
        updates, min_tokens = self._sequence.generate(job), job.sampling.get("min_tokens", 0)
        async with aclosing(written.read(updates, min_tokens=min_tokens)) as pieces:
            async for piece in pieces:
                yield piece

    def _keep(self, text: str) -> None:
        """Go on from a text that the model wrote, and whose end may lie inside a token."""
        self._sequence.keep_tokens(self._encode(text))

    def _append(self, text: str) -> None:
        self._sequence.append(self._encode(text))

    def _encode(self, text: str) -> list[int]:
        tokenizer = self._sequence.services.tokenizer
        return tokenizer.encode_escaped(self._format.markers.unmark(text), is_continuation=True)

    def _send(self, call: CallPiece) -> None:
        self._sequence.output.tool_calls.append(call)
        self._sequence.notify()


class _Words:
    """Emits words together with the log-probabilities of the tokens that begin inside them."""

    def __init__(self, sequence: Sequence, token_bytes: list[bytes]) -> None:
        self._sequence = sequence
        self._token_bytes = token_bytes
        self._waiting: deque[TokenLogprob] = deque()
        self._num_bytes_ahead = 0

    def emit(self, piece: Piece, words: str, shown: str) -> None:
        self._waiting += piece.logprobs
        self._num_bytes_ahead += len(words.encode())
        logprobs = []
        while self._waiting and self._num_bytes_ahead > 0:
            logprobs.append(self._waiting.popleft())
            self._num_bytes_ahead -= len(self._token_bytes[logprobs[-1].token_id])
        self._sequence.emit(Piece(shown, logprobs, piece.end_logprob))
