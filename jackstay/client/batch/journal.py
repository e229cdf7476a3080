"""A batch's stored state: its rows and each row's result, in SQLite beside the output.

The journal is the record, and the output is written from it. A result is one atomic insert under
its row's number, so no interruption can lose a row or count one twice.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from jackstay.client.batch.inputs.row import Row
from jackstay.client.batch.private_files import OWNER_ONLY, make_private
from jackstay.client.batch.results import Answer, Result
from jackstay.client.batch.values import from_json, to_json
from jackstay.errors import SetupError

_APPLICATION_ID = int.from_bytes(b"JKST")
_PAGE_ROWS = 64
_MIGRATIONS = (
    (
        "CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
        "CREATE TABLE rows (number INTEGER PRIMARY KEY, json TEXT NOT NULL)",
        "CREATE TABLE results (number INTEGER PRIMARY KEY, output_json TEXT, error_json TEXT)",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ),
    (
        "ALTER TABLE results ADD COLUMN cut_at INTEGER",
        "ALTER TABLE results ADD COLUMN details_json TEXT",
    ),
)
"""The statements that lead to each format from the one before."""
_IS_PENDING = "(output_json IS NULL OR coalesce(cut_at < :max_tokens, FALSE))"

FORMAT_VERSION = len(_MIGRATIONS)
"""Covers the tables and the bytes of the output, which a later run compares with its own."""


class Journal:
    """Holds an exclusive lock while it is open. Without a path, it is kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        try:
            if path:
                with suppress(FileExistsError):  # SQLite gives its own files this one's mode.
                    path.touch(OWNER_ONLY, exist_ok=False)
            self._db = sqlite3.connect(path or ":memory:", timeout=0, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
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
            version = 0 if is_empty else self._one("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise SetupError(f"{self.path} was written by a newer jackstay: upgrade")
            for suffix in ("", "-wal") if self.path else ():  # Format 1 let anyone read them.
                make_private(Path(f"{self.path}{suffix}"))
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            with self._db:
                self._db.execute("BEGIN EXCLUSIVE")
                for statements in _MIGRATIONS[version:]:
                    for statement in statements:
                        self._db.execute(statement)
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SetupError(f"another batch is using {self.path}") from None
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise foreign from None
            raise

    def read_facts(self) -> dict[str, Any]:
        """What is known of the whole batch. Empty if `start` has never finished."""
        facts = self._db.execute("SELECT name, json FROM facts")
        return {name: json.loads(text) for name, text in facts}

    def write_fact(self, name: str, value: Any) -> None:
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def start(self, rows: Iterable[Row], describe: Callable[[], dict[str, Any]]) -> None:
        """Replace all that is stored. `describe` gives the facts, once the rows have been read."""
        with self._db:
            self._db.execute("BEGIN")
            for table in ("facts", "rows", "results"):
                self._db.execute(f"DELETE FROM {table}")
            texts = (to_json(row, ensure_ascii=True) for row in rows)
            self._db.executemany("INSERT INTO rows VALUES (?, ?)", enumerate(texts))
            for name, value in describe().items():
                self.write_fact(name, value)

    def record_answer(self, index: int, answer: Answer) -> None:
        details = {name: value for name, value in answer._asdict().items() if value is not None}
        self._db.execute(
            "INSERT OR REPLACE INTO results VALUES (?, ?, NULL, ?, ?)",
            (index, details.pop("output_json"), details.pop("cut_at", None), json.dumps(details)),
        )

    def record_error(self, index: int, error: str) -> None:
        """A row that was cut keeps its text when a second try fails."""
        self._db.execute(
            "INSERT INTO results (number, error_json) VALUES (?, ?) ON CONFLICT (number) "
            "DO UPDATE SET error_json = excluded.error_json WHERE output_json IS NULL",
            (index, json.dumps(error)),
        )

    def count_rows(self) -> int:
        return self._one("SELECT count(*) FROM rows")

    def count_finished(self, stop: int, max_tokens: int) -> tuple[int, int]:
        """How many rows before `stop` are not pending, and how many of those were cut."""
        query = (
            "SELECT count(*), count(cut_at) FROM results "
            f"WHERE number < :stop AND NOT {_IS_PENDING}"
        )
        return self._db.execute(query, {"stop": stop, "max_tokens": max_tokens}).fetchone()

    def pending_rows(self, stop: int, max_tokens: int) -> Iterator[tuple[int, Row]]:
        """The rows before `stop` that were never tried, failed, or were cut below `max_tokens`."""
        for index, text in self._pages("rows.json", _IS_PENDING, 0, stop, max_tokens=max_tokens):
            yield index, Row(*from_json(text))

    def results(self, start: int = 0, stop: int = 2**62) -> Iterator[Result]:
        """The results from row `start` on, up to `stop` or the first row that has none."""
        columns = "rows.json, output_json, error_json, cut_at, details_json"
        for index, row, output, error, cut_at, details in self._pages(columns, "TRUE", start, stop):
            if output is None and error is None:
                return
            answer = output and Answer(output, cut_at=cut_at, **json.loads(details or "{}"))
            yield Result(index, Row(*from_json(row)).content, answer, error and json.loads(error))

    def has_results(self) -> bool:
        return bool(self._one("SELECT EXISTS (SELECT * FROM results)"))

    def close(self) -> None:
        """A journal without results is of no use to a later run, and is removed."""
        with closing(self._db):
            is_worth_keeping = self.has_results()
        if self.path and not is_worth_keeping:
            self.path.unlink(missing_ok=True)

    def _pages(
        self, columns: str, condition: str, start: int, stop: int, **values: int
    ) -> Iterator[tuple[Any, ...]]:
        """Read in pages: a cursor left open would stop SQLite from emptying its log."""
        query = (
            f"SELECT number, {columns} FROM rows LEFT JOIN results USING (number) "
            f"WHERE number >= :start AND number < :stop AND {condition} "
            f"ORDER BY number LIMIT {_PAGE_ROWS}"
        )
        while page := self._db.execute(query, {"start": start, "stop": stop, **values}).fetchall():
            yield from page
            start = page[-1][0] + 1

    def _one(self, query: str) -> int:
        return self._db.execute(query).fetchone()[0]
