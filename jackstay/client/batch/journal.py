"""A batch's stored state: its rows and each row's result, in SQLite beside the output.

The journal is the record, and the output is written from it. A result is one atomic insert under
its row's number, so no interruption can lose a row or count one twice.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from jackstay.client.batch.rows import Row
from jackstay.errors import SetupError

FORMAT_VERSION = 1
"""Covers the tables and the bytes of the output, which a later run compares with its own."""

_APPLICATION_ID = int.from_bytes(b"JKST")
_PAGE_ROWS = 64
_TABLES = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE rows (number INTEGER PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE results (number INTEGER PRIMARY KEY, output_json TEXT, error_json TEXT)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Result(NamedTuple):
    index: int  # type: ignore[assignment]
    input: Any
    output_json: str | None
    """JSON as the model wrote it: a float might round a number to one that breaks the guide."""
    error: str | None


class Journal:
    """Holds an exclusive lock while it is open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        except sqlite3.Error as error:
            raise SetupError(f"cannot create {path}: {error}") from None
        try:
            self._claim()
        except BaseException:
            self._db.close()
            raise

    def _claim(self) -> None:
        foreign = SetupError(f"{self.path} is not a batch's journal: choose another output")
        try:
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            is_empty = not self._one("SELECT count(*) FROM sqlite_schema")
            if not is_empty and self._one("PRAGMA application_id") != _APPLICATION_ID:
                raise foreign
            if not is_empty and self._one("PRAGMA user_version") > FORMAT_VERSION:
                raise SetupError(f"{self.path} was written by a newer jackstay: upgrade")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            with self._db:
                self._db.execute("BEGIN EXCLUSIVE")
                for statement in _TABLES if is_empty else ():
                    self._db.execute(statement)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SetupError(f"another batch is using {self.path}") from None
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise foreign from None
            raise

    def read_facts(self) -> dict[str, Any]:
        """What `start` was told. Empty if it has never finished."""
        facts = self._db.execute("SELECT name, json FROM facts")
        return {name: json.loads(text) for name, text in facts}

    def start(self, rows: Iterable[Row], describe: Callable[[], dict[str, Any]]) -> None:
        """Replace all that is stored. `describe` gives the facts, once the rows have been read."""
        with self._db:
            self._db.execute("BEGIN")
            for table in ("facts", "rows", "results"):
                self._db.execute(f"DELETE FROM {table}")
            self._db.executemany("INSERT INTO rows VALUES (?, ?)", enumerate(map(json.dumps, rows)))
            named = [(name, json.dumps(value)) for name, value in describe().items()]
            self._db.executemany("INSERT INTO facts VALUES (?, ?)", named)

    def record(
        self, index: int, *, output_json: str | None = None, error: str | None = None
    ) -> None:
        texts = (output_json, None if error is None else json.dumps(error))
        self._db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", (index, *texts))

    def count_rows(self) -> int:
        return self._one("SELECT count(*) FROM rows")

    def count_outputs(self) -> int:
        return self._one("SELECT count(output_json) FROM results")

    def unanswered_rows(self) -> Iterator[tuple[int, Row]]:
        """The rows without an output, in order: those never tried and those that failed."""
        for index, text in self._pages("rows.json", "output_json IS NULL", 0):
            yield index, Row(*json.loads(text))

    def results(self, start: int, stop: int) -> Iterator[Result]:
        """The results from row `start` on, up to `stop` or the first row that has none."""
        columns = "rows.json, output_json, error_json"
        for index, row, output, error in self._pages(columns, f"number < {stop:d}", start):
            if output is None and error is None:
                return
            content = Row(*json.loads(row)).content
            yield Result(index, content, output, error and json.loads(error))

    def has_results(self) -> bool:
        return bool(self._one("SELECT EXISTS (SELECT * FROM results)"))

    def close(self) -> None:
        """A journal without results is of no use to a later run, and is removed."""
        with closing(self._db):
            is_worth_keeping = self.has_results()
        if not is_worth_keeping:
            self.path.unlink(missing_ok=True)

    def _pages(self, columns: str, condition: str, start: int) -> Iterator[tuple[Any, ...]]:
        """Read in pages: a cursor left open would stop SQLite from emptying its log."""
        query = (
            f"SELECT number, {columns} FROM rows LEFT JOIN results USING (number) "
            f"WHERE number >= ? AND {condition} ORDER BY number LIMIT {_PAGE_ROWS}"
        )
        while page := self._db.execute(query, (start,)).fetchall():
            yield from page
            start = page[-1][0] + 1

    def _one(self, query: str) -> int:
        return self._db.execute(query).fetchone()[0]
