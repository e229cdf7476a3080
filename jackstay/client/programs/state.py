"""The `s` of a program. Appending returns at once and reading waits, so branches overlap."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Self

from jackstay.client import background
from jackstay.client.async_client import AsyncClient
from jackstay.client.programs.expressions import BeginTurn, EndTurn, Expression, Gen, Step, steps_of
from jackstay.client.programs.transcript import Transcript
from jackstay.client.replies import Reply
from jackstay.client.requests import Options
from jackstay.errors import RequestError

Change = Callable[[Transcript], Awaitable[Transcript]]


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

    async def apply(self, steps: tuple[Step, ...], transcript: Transcript) -> Transcript:
        for step in steps:
            match step:
                case str():
                    transcript = transcript.with_text(step)
                case BeginTurn(role):
                    transcript = transcript.with_turn(role)
                case EndTurn():
                    transcript = transcript.with_turn_ended()
                case Gen(name, output, options):
                    prompt, placement = transcript.next_request()
                    merged = self._defaults | options | placement
                    reply = await self._client.reply(prompt, output, **merged)
                    transcript = transcript.with_reply(name, reply)
        return transcript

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


class State:
    """A program's text so far, and the values that it has generated.

    A failed `gen()` raises when the state is next read.
    """

    ret_value: Any = None
    """What the program's function returned."""

    def __init__(self, run: Run, latest: Future[Transcript] | None = None) -> None:
        self._run = run
        self._latest = latest

    def __iadd__(self, part: Expression | str) -> Self:
        self._latest = self._run.after(self._latest, partial(self._run.apply, steps_of(part)))
        return self

    def __getitem__(self, name: str) -> Any:
        """The value of `gen(name)`, parsed as the type that it asked for."""
        return self.reply(name).value

    def __contains__(self, name: str) -> bool:
        return name in self._read().replies

    def reply(self, name: str) -> Reply[Any]:
        """The whole reply of `gen(name)`, with its text and token counts."""
        return self._read().replies[name]

    def text(self) -> str:
        """Everything so far. A chat is shown as one `role: content` paragraph per turn."""
        transcript = self._read()
        turns = (f"{role}: {content}" for role, content in transcript.turns)
        return transcript.plain_text or "\n\n".join(turns)

    def messages(self) -> list[dict[str, str]]:
        return [turn._asdict() for turn in self._read().turns]

    def wait(self) -> None:
        """Wait for all that has been appended, and raise its error if it has one."""
        self._read()

    def fork(self, num_branches: int) -> list["State"]:
        """Copies of this state that run in parallel. This state is not changed by them."""
        shared = self._latest
        if num_branches > 1:
            shared = self._run.after(shared, self._run.warm_cache)
        return [State(self._run, shared) for _ in range(num_branches)]

    def system(self) -> AbstractContextManager[None]:
        return self._turn("system")

    def user(self) -> AbstractContextManager[None]:
        return self._turn("user")

    def assistant(self) -> AbstractContextManager[None]:
        """`with s.assistant():` puts all that is appended inside it into one turn."""
        return self._turn("assistant")

    @contextmanager
    def _turn(self, role: str) -> Iterator[None]:
        self += Expression((BeginTurn(role),))
        yield
        self += Expression((EndTurn(),))

    def _read(self) -> Transcript:
        return self._latest.result() if self._latest else Transcript()
