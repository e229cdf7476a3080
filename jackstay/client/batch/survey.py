"""What one pass over a batch's input finds out. There is only one, so the input may be a pipe."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jackstay.client.batch.rows import Row, read_rows
from jackstay.client.batch.template import PromptTemplate
from jackstay.errors import RequestError

MAX_TABLE_COLUMNS = 16_000


class Survey:
    def __init__(self, path: Path, template: PromptTemplate, *, lists_columns: bool) -> None:
        self._path = path
        self._template = template
        self._lists_columns = lists_columns
        self._digest = hashlib.sha256()
        self._columns: dict[str, None] = {}
        self._notes: list[str] = []
        self._num_rows = 0
        self._num_empty: Counter[str] = Counter()
        self._first_empty_line: dict[str, int] = {}

    def read(self) -> Iterator[Row]:
        """Yield the rows, and at the end refuse a file in which none makes a prompt."""
        first_problem, is_usable = None, False
        for row in read_rows(self._path, self._template.columns, self._notes):
            self._take_in(row)
            if not is_usable:
                problem = row.problem or self._find_template_problem(row)
                is_usable = problem is None
                first_problem = first_problem or f"line {row.line}: {problem}"
            yield row
        if not self._num_rows:
            raise RequestError(f"{self._path} has no rows")
        if not is_usable:
            raise RequestError(f"no row of {self._path} can be used; {first_problem}")

    def facts(self) -> dict[str, Any]:
        empty = [
            f"{name!r} is empty in {count:,} of {self._num_rows:,} rows, first on line "
            f"{self._first_empty_line[name]}; remove those that are no data, such as totals"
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
        for name in self._template.find_empty_columns(row.content):
            self._num_empty[name] += 1
            self._first_empty_line.setdefault(name, row.line)
        if self._lists_columns:
            self._columns.update(dict.fromkeys(row.content))
            if len(self._columns) > MAX_TABLE_COLUMNS:
                raise RequestError(
                    f"{self._path} has more than {MAX_TABLE_COLUMNS:,} columns: write JSONL"
                )

    def _find_template_problem(self, row: Row) -> str | None:
        try:
            self._template.fill(row.content)
        except RequestError as error:
            return str(error)
        return None
