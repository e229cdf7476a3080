"""What one pass over a batch's input finds out. There is only one, so the input may be a pipe."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from jackstay.client.batch.formats import has_columns
from jackstay.client.batch.inputs import name_of, read_rows
from jackstay.client.batch.inputs.row import Row
from jackstay.client.batch.job import Job
from jackstay.client.batch.template import find_column
from jackstay.client.batch.values import to_text
from jackstay.errors import RequestError

MAX_TABLE_COLUMNS = 16_000


class Survey:
    def __init__(self, job: Job, *, needs_gold: bool) -> None:
        self._job = job
        self._name = name_of(job.input, "the input")
        self._lacks_gold = needs_gold
        self._lists_columns = job.output is not None and has_columns(job.output)
        self._digest = hashlib.sha256()
        self._columns: dict[str, None] = {}
        self._notes: list[str] = []
        self._num_rows = 0
        self._num_empty: Counter[str] = Counter()
        self._first_empty_place: dict[str, str] = {}

    def read(self) -> Iterator[Row]:
        """Yield the rows, and at the end refuse a file in which none makes a prompt."""
        job, first_problem, is_usable = self._job, None, False
        for row in read_rows(job.input, job.template.columns, self._notes, job.quoting):
            self._take_in(row)
            if not is_usable:
                problem = row.problem or self._find_template_problem(row)
                is_usable = problem is None
                first_problem = first_problem or f"{row.place}: {problem}"
            yield row
        if not self._num_rows:
            raise RequestError(f"{self._name} has no rows")
        if not is_usable:
            raise RequestError(f"no row of {self._name} can be used; {first_problem}")
        if self._lacks_gold:
            raise RequestError(f"no row of {self._name} has an answer in the column {job.gold!r}")

    def facts(self) -> dict[str, Any]:
        empty = [
            f"{name!r} is empty in {count:,} of {self._num_rows:,} rows, first on "
            f"{self._first_empty_place[name]}; remove those that are no data, such as totals"
            for name, count in self._num_empty.items()
        ]
        return {
            "input": self._digest.hexdigest(),
            "columns": list(self._columns),
            "notes": self._notes + empty,
        }

    def _take_in(self, row: Row) -> None:
        self._num_rows += 1
        self._digest.update(f"{json.dumps(row.content)}\n".encode())
        if row.problem:
            return
        self._lacks_gold = self._lacks_gold and self._job.read_gold(row.content) is None
        for name in {find_column(row.content, name) for name in self._job.template.columns}:
            if name is not None and not to_text(row.content[name]).strip():
                self._num_empty[name] += 1
                self._first_empty_place.setdefault(name, row.place)
        if self._lists_columns:
            self._columns.update(dict.fromkeys(row.content))
            if len(self._columns) > MAX_TABLE_COLUMNS:
                raise RequestError(
                    f"{self._name} has more than {MAX_TABLE_COLUMNS:,} columns: write JSONL"
                )

    def _find_template_problem(self, row: Row) -> str | None:
        try:
            self._job.fill(row.content)
        except RequestError as error:
            return str(error)
        return None
