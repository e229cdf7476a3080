"""Carrying out a program's steps on the background loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

from jackstay.client import background
from jackstay.client.async_client import AsyncClient
from jackstay.client.programs.expressions import BeginTurn, EndTurn, Gen, Step
from jackstay.client.programs.transcript import Transcript
from jackstay.client.replies import Reply
from jackstay.client.requests import Options
from jackstay.client.seeds import derive_seed
from jackstay.errors import RequestError

Change = Callable[[Transcript], Awaitable[Transcript]]
BranchPath = tuple[int, ...]
"""Which run of a batch and which branch of each fork this is. Its seed is derived from that."""


class Run:
    """What the branches of one run share: the client, and the work that they have started."""

    def __init__(self, client: AsyncClient, defaults: Options) -> None:
        self._client = client
        self._defaults = defaults
        self._started: list[Future[Transcript]] = []
        self._is_cancelled = False

    def after(self, earlier: Future[Transcript] | None, change: Change) -> Future[Transcript]:
        async def in_turn() -> Transcript:
            return await change(await asyncio.wrap_future(earlier) if earlier else Transcript())

        self._started.append(future := background.submit(in_turn()))
        if self._is_cancelled:
            future.cancel()
            raise CancelledError
        return future

    def wait(self) -> None:
        for future in self._started:
            future.exception()

    def cancel(self) -> None:
        self._is_cancelled = True
        for future in self._started:
            future.cancel()

    async def apply(
        self, steps: tuple[Step, ...], path: BranchPath, transcript: Transcript
    ) -> Transcript:
        for step in steps:
            match step:
                case str():
                    transcript = transcript.with_text(step)
                case BeginTurn(role):
                    transcript = transcript.with_turn(role)
                case EndTurn():
                    transcript = transcript.with_turn_ended()
                case Gen():
                    reply = await self._gen(step, path, transcript)
                    transcript = transcript.with_reply(step.name, reply)
        return transcript

    async def _gen(self, step: Gen, path: BranchPath, transcript: Transcript) -> Reply[Any]:
        prompt, placement = transcript.next_request()
        options = derive_seed(self._defaults | step.options | placement, *path)
        return await self._client.reply(prompt, step.output, **options)

    async def warm_cache(self, transcript: Transcript) -> Transcript:
        """Compute the prefix once. Branches that arrived together might each compute it."""
        if transcript.plain_text or transcript.turns:
            is_in_question = transcript.turns and transcript.turns[-1].role != "assistant"
            askable = transcript.with_turn_ended() if is_in_question else transcript
            prompt, placement = askable.next_request()
            # A chat template may refuse half a conversation. The branches then go without.
            with suppress(RequestError):
                await self._client.reply(prompt, **placement | Options(max_tokens=1))
        return transcript
