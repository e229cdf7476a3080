"""How the supervisor tells its other processes that the server is stopping.

It uses a file, since a Python model never sees the SIGTERM that Triton gets.
"""

import os
from dataclasses import dataclass
from pathlib import Path

DRAIN_FILE_VARIABLE = "JACKSTAY_DRAIN_FILE"


@dataclass(frozen=True)
class Drain:
    file: Path

    @classmethod
    def from_environment(cls) -> "Drain | None":
        """None where Triton was started without a supervisor."""
        return cls(Path(file)) if (file := os.environ.get(DRAIN_FILE_VARIABLE)) else None

    def begin(self) -> None:
        """From now on, new requests are refused."""
        self.file.touch()

    def expire(self) -> None:
        """From now on, requests in flight fail too."""
        self.file.write_text("expired")

    @property
    def has_begun(self) -> bool:
        return self.file.exists()

    @property
    def has_expired(self) -> bool:
        return self.has_begun and self.file.stat().st_size > 0
