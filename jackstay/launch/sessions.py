"""Finding and killing processes by session id, which orphans and mpirun's ranks both keep."""

import os
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

_KILL_TIMEOUT_S = 10


def find_members(session_ids: Collection[int]) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) in session_ids and is_alive(process := psutil.Process(pid)):
                members.append(process)
    return members


def with_descendant_sessions(session_ids: Collection[int]) -> set[int]:
    """Add the sessions that their members' descendants have started, as MPI's daemon does."""
    found = set(session_ids)
    for member in find_members(session_ids):
        with suppress(psutil.Error):
            for descendant in member.children(recursive=True):
                with suppress(ProcessLookupError):
                    found.add(os.getsid(descendant.pid))
    return found


def kill_sessions(session_ids: Collection[int]) -> None:
    session_ids = with_descendant_sessions(session_ids)
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while (members := find_members(session_ids)) and time.monotonic() < deadline:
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
