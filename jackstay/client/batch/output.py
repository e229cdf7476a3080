"""The output file. A later run can tell that this batch wrote it, and that nobody changed it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from jackstay.client.batch.formats import LineFormat
from jackstay.client.batch.journal import Journal
from jackstay.client.batch.private_files import open_binary
from jackstay.errors import SetupError


class AppendedOutput:
    """At every moment, the file is a prefix of the journal's results in their format."""

    def __init__(
        self,
        path: Path,
        journal: Journal,
        file_format: LineFormat,
        first_pending: int,
        *,
        private: bool,
    ) -> None:
        """Open or create the file, and cut it back to the first row that is still to be tried."""
        self._path = path
        self._journal = journal
        self._format = file_format
        self._num_written = 0
        self._has_failed_write = False
        self._is_new = not path.exists()
        self._file = open_binary(path, "a+b", private=private)
        try:
            self._file.truncate(self._check_and_count_bytes(first_pending))
        except BaseException:
            self._file.close()
            raise
        if not self._num_written:
            self._file.write(file_format.header)

    def update(self, stop: int) -> None:
        """Append the results of the rows before `stop`. They must not change afterwards."""
        if self._has_failed_write:  # Another write would leave a gap.
            return
        self._has_failed_write = True
        for result in self._journal.results(self._num_written, stop):
            self._file.write(self._format.encode(result))
            self._num_written += 1
        self._file.flush()
        self._has_failed_write = False

    def close(self) -> None:
        """A run that got no result leaves nothing behind that would stand in the next one's way."""
        with self._file:
            self.update(self._journal.count_rows())
            if not self._journal.has_results():
                self._file.truncate(0)
                if self._is_new:
                    self._path.unlink(missing_ok=True)

    def _check_and_count_bytes(self, stop: int) -> int:
        """Compare the whole file with the journal. Returns the size of its rows before `stop`."""
        self._file.seek(0)
        num_bytes = 0
        if self._holds_next(self._format.header):
            for result in self._journal.results():
                if not self._holds_next(self._format.encode(result)):
                    break
                if result.index < stop:
                    self._num_written += 1
                    num_bytes = self._file.tell()
        if self._file.read(1):
            raise _changed(self._path)
        return num_bytes

    def _holds_next(self, expected: bytes) -> bool:
        """False where the file ends early, as after a kill."""
        found = self._file.read(len(expected))
        if not expected.startswith(found):
            raise _changed(self._path)
        return found == expected


class ReplacedOutput:
    """Written whole when a run ends, for Parquet and for results that depend on all rows.

    The journal holds the digest of each version that may be on disk.
    """

    def __init__(
        self, path: Path, journal: Journal, write: Callable[[IO[bytes]], None], *, private: bool
    ) -> None:
        self._path = path
        self._journal = journal
        self._write = write
        self._private = private
        self._is_new = not path.exists()
        open_binary(path, "ab", private=private).close()  # A missing output means "start again".
        self._check()

    def update(self, stop: int) -> None:
        """Nothing is written before the run ends."""

    def close(self) -> None:
        if not self._journal.has_results():
            if self._is_new:
                self._path.unlink(missing_ok=True)
            return
        target = self._path.resolve()
        partial = target.with_name(f"{target.name}.jackstay-partial")
        partial.unlink(missing_ok=True)
        try:
            with open_binary(partial, "xb", private=self._private) as file:
                self._write(file)
            self._journal.write_fact("output_digests", [self._check(), _digest(partial)])
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _check(self) -> str | None:
        """The file's digest, or None if it is empty."""
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        digest = _digest(self._path)
        if digest not in self._journal.read_facts().get("output_digests", ()):
            raise _changed(self._path)
        return digest


Output = AppendedOutput | ReplacedOutput


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _changed(path: Path) -> SetupError:
    return SetupError(
        f"{path} is not as this batch left it, so it will not be overwritten. Choose "
        "another output, or keep a copy and empty the file: the next run then writes it again"
    )
