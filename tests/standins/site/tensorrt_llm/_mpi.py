"""The ranks that the stand-in `mpirun` started, meeting through files."""

import fcntl
import os
import time
from pathlib import Path

GATHER_TIMEOUT_S = 180


class World:
    def __init__(self):
        self.rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
        self.size = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
        self._leader_lock = None

    def gather(self):
        """Wait until every rank has made its executor."""
        if self.size == 1:
            return
        folder = Path(os.environ["PMIX_SERVER_TMPDIR"])
        self._leader_lock = (folder / "leader").open("a")
        if self.rank == 0:
            fcntl.flock(self._leader_lock, fcntl.LOCK_EX)
        (folder / f"rank{self.rank}").touch()
        deadline = time.monotonic() + GATHER_TIMEOUT_S
        while len(list(folder.glob("rank*"))) < self.size:
            if time.monotonic() > deadline:
                raise RuntimeError("Not every rank loaded the engine")
            time.sleep(0.1)

    def leave(self):
        if self._leader_lock:
            fcntl.flock(self._leader_lock, fcntl.LOCK_SH)
            self._leader_lock.close()
            self._leader_lock = None
