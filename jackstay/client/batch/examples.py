"""Labelled rows, of which the nearest are shown to the model as earlier turns."""

import asyncio
import hashlib
import json
from itertools import takewhile
from typing import NamedTuple

from jackstay.client.batch.inputs import Source, name_of, read_rows
from jackstay.client.batch.inputs.row import Row
from jackstay.client.batch.job import Job
from jackstay.client.batch.labelling.embeddings import Floats, load_embedder
from jackstay.client.batch.labelling.labels import list_choices
from jackstay.client.batch.labelling.search import Search
from jackstay.client.batch.labelling.vote import Vote
from jackstay.client.batch.template import Messages
from jackstay.client.batch.values import to_json
from jackstay.client.outputs import is_json
from jackstay.errors import RequestError


class Example(NamedTuple):
    text: str
    """What is searched: the row's own words, without the template's."""
    prompt: str | Messages
    answer: str


class Question(NamedTuple):
    prompt: str | Messages
    vote: Floats | None = None
    """For a choice, the log-probability that the examples give each option."""


class Examples:
    def __init__(self, job: Job, source: Source) -> None:
        """Read and check them all. Searching needs `build_index` first."""
        self._job = job
        self._choices = {choice: index for index, choice in enumerate(list_choices(job.guide))}
        self._name = name_of(source, "the examples")
        self._vote: Vote | None = None
        notes: list[str] = []
        rows = read_rows(source, [*job.template.columns, str(job.gold)], notes, job.quoting)
        read = [self._read(row) for row in rows]
        self._examples = [example for example in read if example]
        if not self._examples:
            raise RequestError(f"no row of {self._name} has an answer in the column {job.gold!r}")
        if num_skipped := len(read) - len(self._examples):
            notes.append(f"rows with no answer in {job.gold!r} are skipped: {num_skipped:,}")
        answered = {example.answer for example in self._examples}
        if missing := [choice for choice in self._choices if choice not in answered]:
            notes.append(f"{len(missing):,} of the choices have no example, such as {missing[0]!r}")
        self.notes = [f"{self._name}: {note}" for note in notes]
        self.digest = hashlib.sha256(json.dumps(self._examples).encode()).hexdigest()

    async def build_index(self) -> None:
        texts, labels = [example.text for example in self._examples], list(self._choices)
        self._search = await asyncio.to_thread(Search, texts, labels)
        if self._job.embeddings:
            embedder = await asyncio.to_thread(load_embedder, self._job.embeddings)
            await self._search.add_embeddings(embedder)
        if labels:
            answers = [self._choices[example.answer] for example in self._examples]
            self._vote = await asyncio.to_thread(Vote, self._search, answers, labels)

    def list_hardest(self, count: int) -> list[tuple[Example, int]]:
        """The examples that the vote is least sure of, each with the position of its choice."""
        hardest = [self._examples[index] for index in self._vote.hardest] if self._vote else []
        return [(example, self._choices[example.answer]) for example in hardest[:count]]

    def pose(self, text: str, prompt: str | Messages) -> Question:
        """`prompt` after its nearest examples. The nearest is last, where it counts the most."""
        match = self._search.match(text)
        prefix = self._job.options.get("reply_prefix", "")
        if prefix[-1:].isalnum() or prefix.endswith(":"):
            prefix += " "  # As the model will write it. The server keeps it out of the reply.
        shown: Messages = []
        for index in reversed(match.find_nearest(self._job.num_examples)):
            example = self._examples[index]
            shown += _split_system(example.prompt)[1]
            shown.append({"role": "assistant", "content": prefix + example.answer})
        system, turns = _split_system(prompt)
        return Question([*system, *shown, *turns], self._vote.cast(match) if self._vote else None)

    def _read(self, row: Row) -> Example | None:
        job = self._job
        try:
            if row.problem:
                raise RequestError(row.problem)
            if (gold := job.read_gold(row.content)) is None:
                return None
            answer = to_json(gold) if is_json(job.guide) else gold
            if self._choices and answer not in self._choices:
                raise RequestError(f"the answer {answer!r} is none of the choices")
            if job.guide and not self._choices:
                job.guide.check(answer)
            return Example(job.extract_text(row.content), job.fill(row.content), answer)
        except RequestError as error:
            raise RequestError(f"{self._name}, {row.place}: {error}") from None


def _split_system(prompt: str | Messages) -> tuple[Messages, Messages]:
    """The system messages that a prompt starts with, and its other turns."""
    if isinstance(prompt, str):
        return [], [{"role": "user", "content": prompt}]
    system = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), prompt))
    return system, prompt[len(system) :]
