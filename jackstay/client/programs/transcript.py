"""What a program has said and generated so far. Immutable, so that branches can share one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from jackstay.client.replies import Reply
from jackstay.client.requests import Options, Prompt
from jackstay.errors import RequestError

Replies = Reply[Any] | list["Replies"]
"""What a name holds: one reply or, after a join, what it held in each branch."""


class Turn(NamedTuple):
    role: str
    content: str = ""


@dataclass(frozen=True)
class Transcript:
    """Plain text, or else chat turns. In a chat, text outside any turn is the assistant's."""

    plain_text: str = ""
    turns: tuple[Turn, ...] = ()
    is_last_turn_open: bool = False
    replies: Mapping[str, Replies] = field(default_factory=dict)

    def with_text(self, text: str) -> Self:
        if not self.turns:
            return replace(self, plain_text=self.plain_text + text)
        if not self.is_last_turn_open:
            return self.with_turn("assistant").with_text(text)
        *earlier, (role, content) = self.turns
        return replace(self, turns=(*earlier, Turn(role, content + text)))

    def with_turn(self, role: str) -> Self:
        if self.plain_text:
            raise RequestError(f"a {role} turn cannot follow plain text: put that text in a turn")
        return replace(self, turns=(*self.turns, Turn(role)), is_last_turn_open=True)

    def with_turn_ended(self) -> Self:
        return replace(self, is_last_turn_open=False)

    def with_reply(self, name: str | None, reply: Reply[Any]) -> Self:
        replies = self.replies if name is None else {**self.replies, name: reply}
        return replace(self.with_text(reply.text), replies=replies)

    def with_branches_joined(self, start: "Transcript", ends: list["Transcript"]) -> Self:
        """Gather what each branch has generated since the fork at `start`."""
        gathered: dict[str, list[Replies]] = {}
        for end in ends:
            for name, reply in end.replies.items():
                if reply is not start.replies.get(name):
                    gathered.setdefault(name, []).append(reply)
        return replace(self, replies={**self.replies, **gathered})

    def next_request(self) -> tuple[Prompt, Options]:
        """The prompt and options that make a model go on from here."""
        if not self.turns:
            return self.plain_text, Options(raw=True)
        *earlier, (role, begun) = self.with_text("").turns
        if role != "assistant":
            raise RequestError(f"gen() belongs in an assistant turn, not in a {role} turn")
        messages = [turn._asdict() for turn in earlier]
        return messages, Options(reply_prefix=begun) if begun else Options()
