"""The `s` of a program. Appending returns at once and reading waits, so branches overlap."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

from jackstay.client.programs.expressions import BeginTurn, EndTurn, Expression, steps_of
from jackstay.client.programs.run import Run
from jackstay.client.programs.transcript import Transcript
from jackstay.client.replies import Reply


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
