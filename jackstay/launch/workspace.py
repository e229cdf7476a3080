"""What one server owns on this machine, and how all of it goes away.

A server has a private temporary folder. Its name prefixes the server's shared memory, its lock is
held for as long as the server lives, and its record lists the server's processes. A keeper
process, this module run as a program, waits for the supervisor to end, even by SIGKILL, and then
removes whatever is left.
"""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from jackstay.launch.sessions import find_members, kill_sessions

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "jackstay-server-"
_RECORD = "server.json"
# The path of a Unix socket has at most 107 bytes, and ours add 36 to that of the parent folder.
_MAX_PARENT_BYTES = 70


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        self.drain_file = folder / "draining"
        # Only this user can reach a socket in the folder.
        self.http_socket = folder / "http"
        self.grpc_socket = folder / "grpc"
        self.metrics_socket = folder / "metrics"

    def read(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / _RECORD).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def record(self, **facts: Any) -> None:
        new_record = self.folder / f"{_RECORD}.new"
        new_record.write_text(json.dumps(self.read() | facts))
        new_record.replace(self.folder / _RECORD)

    @property
    def session_ids(self) -> list[int]:
        return self.read().get("session_ids", [])

    def adopt(self, session_ids: Iterable[int]) -> None:
        self.record(session_ids=list({*self.session_ids, *session_ids}))

    def alias(self, path: Path, name: str) -> Path:
        """`path`, or a link to it that a shell reads as one word."""
        if _is_shell_word(path):
            return path
        (link := self.folder / name).symlink_to(path)
        return link

    def is_in_use(self) -> bool:
        try:
            with _locked(self.folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
        except (BlockingIOError, FileNotFoundError):
            return self.folder.exists()

    def find_supervisor(self) -> psutil.Process | None:
        """The recorded process, if it has this folder open: another may have its id by now."""
        pid = self.read().get("pid")
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            with suppress(OSError, psutil.Error):
                if descriptor.readlink().name == self.name:
                    return psutil.Process(pid)
        return None

    def clear(self, session_ids: list[int] | None = None) -> None:
        kill_sessions(self.session_ids if session_ids is None else session_ids)
        for region in SHARED_MEMORY.glob(f"{self.name}_*"):
            region.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def clear_abandoned(self) -> None:
        """For when the keeper was killed too. The recorded ids may be other programs' by now."""
        still_ours = []
        for process in find_members(self.session_ids):
            with suppress(OSError, psutil.Error):
                if any(self.name in word for word in process.cmdline()):
                    still_ours.append(os.getsid(process.pid))
        self.clear(still_ours)


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    workspace = Workspace(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parent())))
    package_parent = Path(__file__).parents[2]
    with (
        _locked(workspace.folder, fcntl.LOCK_EX) as lock,
        subprocess.Popen(
            [sys.executable, "-m", __name__, workspace.folder],
            cwd=package_parent,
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


def sweep_workspaces() -> list[Workspace]:
    """Clear those of this user that are abandoned, and return those in use."""
    in_use = []
    for folder in _parent().glob(f"{_PREFIX}*/"):
        with suppress(FileNotFoundError):
            # A folder with no record is still being set up by its supervisor.
            if folder.lstat().st_uid == os.getuid() and (folder / _RECORD).exists():
                if (workspace := Workspace(folder)).is_in_use():
                    in_use.append(workspace)
                else:
                    workspace.clear_abandoned()
    return in_use


def _parent() -> Path:
    usual = Path(tempfile.gettempdir())
    is_usable = _is_shell_word(usual) and len(bytes(usual)) <= _MAX_PARENT_BYTES
    return usual if is_usable else Path("/tmp")


def _is_shell_word(path: Path) -> bool:
    """Triton pastes the paths of a Python model and of its backend, unquoted, into `bash -c`."""
    return shlex.quote(str(path)) == str(path)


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
