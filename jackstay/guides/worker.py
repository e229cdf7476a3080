"""Runs work that a guide could make endless in a process of its own, which can be killed.

One idle parent loads what every job needs, once, and forks a child per job. So a job starts in
milliseconds, waits for no other, and its death costs nothing.
"""

import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from jackstay.errors import GuideError, JackstayError, ServerError
from jackstay.guides.limits import MAX_COMPILE_BYTES, OutOfTimeError

_MAX_WAIT_S = 120.0
"""A job of low priority may get no processor at all."""


class Worker:
    """`load(*arguments)` runs once, in the other process, and returns the function for jobs."""

    def __init__(self, load: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        self._setup = (load, arguments)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None

    def start(self) -> None:
        with self._lock:
            self._connect()

    def run(self, *arguments: Any, limit_s: float, niceness: int) -> Any:
        """Raises `OutOfTimeError` once the job has used `limit_s` of processor time."""
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as connection:
            try:
                with theirs, self._lock:
                    socket.send_fds(self._connect(), [b"j"], [theirs.fileno()])
                connection.send((arguments, limit_s, niceness))
                connection.recv()
            except (EOFError, OSError):
                raise ServerError("the process that compiles guides failed to start") from None
            try:
                outcome = connection.recv() if connection.poll(_MAX_WAIT_S) else None
            except (EOFError, OSError):
                outcome = None
        if outcome is None:
            raise OutOfTimeError(
                f"the guide is too complex: compiling it crashed, or passed the limit of "
                f"{limit_s:g} seconds or {MAX_COMPILE_BYTES >> 20} MiB"
            )
        if isinstance(outcome, JackstayError):
            raise outcome
        return outcome

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _connect(self) -> socket.socket:
        if self._process and self._control and self._process.poll() is None:
            return self._control
        self._stop()
        self._control, theirs = socket.socketpair()
        search_path = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        with theirs:
            self._process = subprocess.Popen(
                [_find_python(), "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(search_path),
                    "OMP_NUM_THREADS": "1",
                    "OPENBLAS_NUM_THREADS": "1",
                    "CUDA_VISIBLE_DEVICES": "",
                },
            )
        assert self._process.stdin is not None
        with self._process.stdin as pipe:
            pickle.dump(self._setup, pipe)
        return self._control

    def _stop(self) -> None:
        if self._process and self._control:
            self._control.close()
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process = self._control = None


def _find_python() -> str:
    """Inside Triton's stub, `sys.executable` is whichever Python comes first on the PATH."""
    name = f"python{sysconfig.get_python_version()}"
    folders = [Path(sys.prefix, "bin"), Path(sysconfig.get_config_var("BINDIR"))]
    return next((str(f / name) for f in folders if (f / name).exists()), sys.executable)


def serve(control_fd: int) -> None:
    """The other process. It ends, with its jobs, when the one that started it goes away."""
    control = socket.socket(fileno=control_fd)
    load, arguments = pickle.load(sys.stdin.buffer)
    handle = load(*arguments)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while fds := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_job(handle, Connection(fds[0]))
                finally:
                    os._exit(0)
            os.close(fds[0])
    os.killpg(0, signal.SIGKILL)


def _run_job(handle: Callable[..., Any], connection: Connection) -> None:
    arguments, limit_s, niceness = connection.recv()
    connection.send("started")
    os.nice(niceness)
    max_bytes = psutil.Process().memory_info().vms + MAX_COMPILE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Nothing handles this signal, so it ends the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    try:
        outcome = handle(*arguments)
    except JackstayError as error:
        outcome = error
    except MemoryError:
        return
    except Exception as error:
        outcome = GuideError(f"the guide cannot be compiled: {error!r}")
    connection.send(outcome)
