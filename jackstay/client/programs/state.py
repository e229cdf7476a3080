"""The `s` of a program. Appending returns at once and reading waits, so branches overlap."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

from jackstay.client.programs.expressions import BeginTurn, EndTurn, Expression, steps_of
from jackstay.client.programs.run import BranchPath, Run
from jackstay.client.programs.transcript import Replies, Transcript


class State:
    """A program's text so far, and the values that it has generated.

    A failed `gen()` raises when the state is next read.
    """

    ret_value: Any = None
    """What the program's function returned."""

    def __init__(
        self, run: Run, path: BranchPath, latest: Future[Transcript] | None = None
    ) -> None:
        self._run = run
        self._path = path
        self._num_forks = 0
        self._latest = latest

    def __iadd__(self, part: Expression | str) -> Self:
        change = partial(self._run.apply, steps_of(part), self._path)
        self._latest = self._run.after(self._latest, change)
        return self

    def __getitem__(self, name: str) -> Any:
        """The value of `gen(name)`, parsed as the type that it asked for; after a join, a list."""
        return _value_of(self._read().replies[name])

    def __contains__(self, name: str) -> bool:
        return name in self._read().replies

    def reply(self, name: str) -> Any:
        """The `Reply` of `gen(name)`, with its text and token counts; after a join, a list."""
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

    def fork(self, num_branches: int) -> "Branches":
        """Copies of this state that run in parallel. Only their `join` changes this state."""
        shared = self._latest
        if num_branches > 1:
            shared = self._run.after(shared, self._run.warm_cache)
        self._num_forks += 1
        paths = [(*self._path, self._num_forks, number) for number in range(num_branches)]
        branches = [State(self._run, path, shared) for path in paths]
        return Branches(branches, partial(self._join, State(self._run, self._path, shared)))

    def system(self) -> AbstractContextManager[None]:
        return self._turn("system")

    def user(self) -> AbstractContextManager[None]:
        return self._turn("user")

    def assistant(self) -> AbstractContextManager[None]:
        """`with s.assistant():` puts all that is appended inside it into one turn."""
        return self._turn("assistant")

    def _join(self, start: "State", branches: list["State"]) -> None:
        first, ends = start._read(), [branch._read() for branch in branches]

        async def gather(transcript: Transcript) -> Transcript:
            return transcript.with_branches_joined(first, ends)

        self._latest = self._run.after(self._latest, gather)

    @contextmanager
    def _turn(self, role: str) -> Iterator[None]:
        self += Expression((BeginTurn(role),))
        yield
        self += Expression((EndTurn(),))

    def _read(self) -> Transcript:
        return self._latest.result() if self._latest else Transcript()


class Branches(list[State]):
    """The states of one fork."""

    def __init__(self, states: list[State], join: Callable[[list[State]], None]) -> None:
        super().__init__(states)
        self._join = join

    def join(self) -> None:
        """Wait for every branch, and raise the error of the first that failed.

        In the state that was forked, each name that they generated then holds a list of values.
        """
        self._join(self)


def _value_of(replies: Replies) -> Any:
    return list(map(_value_of, replies)) if isinstance(replies, list) else replies.value
