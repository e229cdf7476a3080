"""The output file, which at every moment is a prefix of what the journal's results spell.

That is how a later run knows that it wrote the file, and that nobody has changed it since.
"""

from pathlib import Path

from jackstay.client.batch.formats import JsonLines, Table
from jackstay.client.batch.journal import Journal
from jackstay.errors import SetupError


class OutputFile:
    def __init__(self, path: Path, journal: Journal, file_format: JsonLines | Table) -> None:
        """Open or create the file, and cut it back to the first row that is still to be tried."""
        self._path = path
        self._journal = journal
        self._format = file_format
        self._num_written = 0
        self._was_cut = False
        self._is_new = not path.exists()
        self._file = path.open("a+b")
        try:
            self._file.truncate(self._count_settled_bytes())
        except BaseException:
            self._file.close()
            raise
        if not self._num_written:
            self._file.write(file_format.header)

    def write_up_to(self, stop: int) -> None:
        """Append the results of the rows before `stop`. They must not change afterwards."""
        if self._was_cut:  # After a failed write, another would leave a gap.
            return
        self._was_cut = True
        for result in self._journal.results(self._num_written, stop):
            self._file.write(self._format.encode(result))
            self._num_written += 1
        self._file.flush()
        self._was_cut = False

    def close(self) -> None:
        """A run that got no result leaves nothing behind that would stand in the next one's way."""
        with self._file:
            if not self._journal.has_results():
                self._file.truncate(0)
                if self._is_new:
                    self._path.unlink(missing_ok=True)

    def _count_settled_bytes(self) -> int:
        self._file.seek(0)
        num_bytes = 0
        if self._holds_next(self._format.header):
            for result in self._journal.results(0, self._journal.count_rows()):
                if not self._holds_next(self._format.encode(result)):
                    break
                if result.error is None and result.index == self._num_written:
                    self._num_written += 1
                    num_bytes = self._file.tell()
        if self._file.read(1):
            raise self._changed()
        return num_bytes

    def _holds_next(self, expected: bytes) -> bool:
        """False where the file ends early, as after a kill."""
        found = self._file.read(len(expected))
        if not expected.startswith(found):
            raise self._changed()
        return found == expected

    def _changed(self) -> SetupError:
        return SetupError(
            f"{self._path} is not as this batch left it, so it will not be overwritten. Choose "
            "another output, or keep a copy and empty the file: the next run then writes it again"
        )
