"""A file that copies or describes a private input must be private too."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO

from jackstay.client.batch.inputs import Source

OWNER_ONLY = 0o600


def is_private(source: Source) -> bool:
    """A group's access counts as private too, since a new file may get another group."""
    return isinstance(source, Path) and not source.stat().st_mode & stat.S_IROTH


def open_binary(path: Path, mode: str, *, private: bool) -> IO[bytes]:
    if not private:
        return path.open(mode)
    make_private(path)
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, OWNER_ONLY))


def make_private(path: Path) -> None:
    # Some file systems have no modes, and only its owner may change a file's.
    with suppress(FileNotFoundError, PermissionError):
        path.chmod(OWNER_ONLY)
