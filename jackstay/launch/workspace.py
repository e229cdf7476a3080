"""What one server owns on this machine, and how all of it goes away.

A server has a private temporary folder. Its name prefixes the server's shared memory, its lock is
held for as long as the server lives, and its record lists the server's processes. A keeper
process, this module run as a program, waits for the supervisor to end, even by SIGKILL, and then
removes whatever is left.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "jackstay-server-"
_RECORD = "server.json"
_KILL_TIMEOUT_S = 10


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / _RECORD).read_bytes())
        except FileNotFoundError:
            return {}

    def record(self, **facts: Any) -> None:
        draft = self.folder / "draft.json"
        draft.write_text(json.dumps(self.read() | facts))
        draft.replace(self.folder / _RECORD)

    def adopt(self, leader_pid: int) -> None:
        """Count a session as this server's. mpirun's ranks leave its group but not its session."""
        self.record(sessions=[*self.read().get("sessions", []), leader_pid])

    def processes(self) -> list[psutil.Process]:
        return session_members(self.read().get("sessions", []))

    def is_in_use(self) -> bool:
        try:
            with _locked(self.folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
        except (BlockingIOError, FileNotFoundError):
            return self.folder.exists()

    def clear(self) -> None:
        kill_sessions(self.read().get("sessions", []))
        self.remove_files()

    def remove_files(self) -> None:
        for region in SHARED_MEMORY.glob(f"{self.folder.name}_*"):
            region.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    for stale in _all_workspaces():
        # Left by a crash of the machine, so its process ids may be other programs' by now.
        if stale.read() and not stale.is_in_use():
            stale.remove_files()
    workspace = Workspace(Path(tempfile.mkdtemp(prefix=_PREFIX)))
    with (
        _locked(workspace.folder, fcntl.LOCK_EX) as lock,
        subprocess.Popen(
            [sys.executable, "-P", __file__, workspace.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock],
            start_new_session=True,
        ),
    ):
        try:
            workspace.record(pid=os.getpid())
            yield workspace
        finally:
            workspace.clear()


def running_workspaces() -> list[Workspace]:
    return [workspace for workspace in _all_workspaces() if workspace.is_in_use()]


def session_members(session_ids: list[int]) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) in session_ids and is_alive(process := psutil.Process(pid)):
                members.append(process)
    return members


def kill_sessions(session_ids: list[int]) -> None:
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while (members := session_members(session_ids)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    try:
        # A killed process shows as a zombie while its other threads still hold its sockets.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


def _all_workspaces() -> Iterator[Workspace]:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/"):
        with suppress(FileNotFoundError):
            if folder.lstat().st_uid == os.getuid():
                yield Workspace(folder)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)


if __name__ == "__main__":
    sys.stdin.read()
    Workspace(Path(sys.argv[1])).clear()
