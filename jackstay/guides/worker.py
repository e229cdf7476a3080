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
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from jackstay.errors import GuideError, JackstayError, ServerError, UnavailableError
from jackstay.guides.limits import MAX_COMPILE_BYTES, MAX_COMPILE_S

_MAX_QUICK_S = 0.5
"""A job that has computed for longer is slow: it is paused until it gets one of a few turns."""
_MAX_SLOW_RUNNING = 2
_MAX_SLOW_JOBS = 16
_QUICK_NICENESS, _SLOW_NICENESS = 10, 15
_MAX_WAIT_S = 300.0
_POLL_S = 0.05


class Worker:
    """`load(*arguments)` runs once, in the other process, and returns the function for jobs."""

    def __init__(
        self,
        load: Callable[..., Callable[..., Any]],
        *arguments: Any,
        limit_s: float = MAX_COMPILE_S,
        max_idle_s: float | None = None,
    ) -> None:
        """After `max_idle_s` without a job, the process gives its memory back until the next."""
        self._setup = (load, arguments, limit_s)
        self._limit_s, self._max_idle_s = limit_s, max_idle_s
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._num_jobs = 0
        self._idle_timer: threading.Timer | None = None
        self._slow_jobs = threading.Semaphore(_MAX_SLOW_JOBS)
        self._slow_turns = threading.Semaphore(_MAX_SLOW_RUNNING)

    def start(self) -> None:
        with self._lock:
            self._connect()

    def run(self, job: Any) -> Any:
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as connection, self._keep_alive():
            try:
                with theirs, self._lock:
                    socket.send_fds(self._connect(), [b"j"], [theirs.fileno()])
                pid = connection.recv()
            except (EOFError, OSError):
                raise ServerError("the process that compiles guides failed to start") from None
            try:
                child = psutil.Process(pid)
                connection.send(job)
                self._wait(child, connection)
                outcome = connection.recv()
            except (EOFError, OSError, psutil.Error):
                raise GuideError(
                    "the guide is too complex: compiling it crashed, or passed the limit of "
                    f"{self._limit_s:g} seconds or {MAX_COMPILE_BYTES >> 20} MiB"
                ) from None
        if isinstance(outcome, JackstayError):
            raise outcome
        return outcome

    @contextlib.contextmanager
    def _keep_alive(self) -> Iterator[None]:
        with self._lock:
            self._num_jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_jobs -= 1
                if self._idle_timer:
                    self._idle_timer.cancel()
                if self._max_idle_s is not None:
                    self._idle_timer = threading.Timer(self._max_idle_s, self._stop_if_idle)
                    self._idle_timer.daemon = True
                    self._idle_timer.start()

    def _stop_if_idle(self) -> None:
        with self._lock:
            if not self._num_jobs:
                self._stop()

    def _wait(self, child: psutil.Process, connection: Connection) -> None:
        """Until the child has answered or died."""
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            while sum(child.cpu_times()[:2]) < _MAX_QUICK_S:
                if connection.poll(_POLL_S):
                    return
            if self._slow_jobs.acquire(blocking=False):
                try:
                    child.suspend()
                    for thread in child.threads():
                        os.setpriority(
                            os.PRIO_PROCESS, thread.id, max(child.nice(), _SLOW_NICENESS)
                        )
                    with self._slow_turns:
                        child.resume()
                        if connection.poll(_MAX_WAIT_S):
                            return
                finally:
                    self._slow_jobs.release()
            child.kill()
            raise UnavailableError("the server is too busy to compile so large a guide; try again")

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
    load, arguments, limit_s = pickle.load(sys.stdin.buffer)
    handle = load(*arguments)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while fds := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_job(handle, Connection(fds[0]), limit_s)
                finally:
                    os._exit(0)
            os.close(fds[0])
    os.killpg(0, signal.SIGKILL)


def _run_job(handle: Callable[..., Any], connection: Connection, limit_s: float) -> None:
    connection.send(os.getpid())
    job = connection.recv()
    os.nice(_QUICK_NICENESS)
    max_bytes = psutil.Process().memory_info().vms + MAX_COMPILE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Nothing handles this signal, so it ends the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    try:
        outcome = handle(job)
    except JackstayError as error:
        outcome = error
    except MemoryError:
        return
    except Exception as error:
        outcome = GuideError(f"the guide cannot be compiled: {error!r}")
    connection.send(outcome)
