"""Runs work that a guide could make endless in a process of its own, which can be killed.

One idle parent loads what every job needs, once, and forks for each job. So a job starts in
milliseconds, waits for no other, and its death costs nothing. `multiprocessing` cannot start that
parent: it would import the caller's main script again.
"""

import contextlib
import math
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
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from jackstay.errors import GuideError, JackstayError, UnavailableError
from jackstay.guides.limits import MAX_COMPILE_BYTES, MAX_COMPILE_S, SliceOverError, check_time

_T = TypeVar("_T")

_SLICE_NICENESS, _UNSLICED_NICENESS = 10, 19
_POLL_S = 0.05
_OWN_FAULTS = {signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL}
"""The signals that a job brings on itself. Any other came from outside."""


class _Death(NamedTuple):
    signal: int


class Worker:
    """`load(*arguments)` runs once, in the other process. Each job gets what it returned."""

    def __init__(
        self,
        load: Callable[..., Any],
        *arguments: Any,
        limit_s: float = MAX_COMPILE_S,
        max_idle_s: float | None = None,
    ) -> None:
        """After `max_idle_s` without a job, the process gives its memory back until the next."""
        self._setup = (load, arguments)
        self._limit_s, self._max_idle_s = limit_s, max_idle_s
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._num_jobs = 0
        self._idle_timer: threading.Timer | None = None
        self._is_closed = False

    def start(self) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._connect()

    def run(self, job: Callable[[Any], _T], slice_s: float = math.inf) -> _T:
        """Raises `SliceOverError` after `slice_s`, and `GuideError` if the job is to blame."""
        is_sliced = slice_s < self._limit_s
        niceness = _SLICE_NICENESS if is_sliced else _UNSLICED_NICENESS
        message = pickle.dumps((job, min(slice_s, self._limit_s), niceness))
        for _ in range(2):
            match self._exchange(message):
                case _Death(signal.SIGPROF) if is_sliced:
                    raise SliceOverError
                case _Death(number) if number in _OWN_FAULTS:
                    raise GuideError(
                        "the guide is too complex: it crashed its process, or passed the limit "
                        f"of {self._limit_s:g} seconds or {MAX_COMPILE_BYTES >> 20} MiB"
                    )
                case _Death():
                    continue
                case JackstayError() as error:
                    raise error
                case result:
                    return result
        raise UnavailableError("the process that works on guides was killed, or could not start")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _exchange(self, message: bytes) -> Any:
        """Closing the connection, as any exception here does, ends the job."""
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as connection, self._keep_alive():
            try:
                with theirs, self._lock:
                    socket.send_fds(self._connect(), [b"j"], [theirs.fileno()])
                connection.send_bytes(message)
                while not connection.poll(_POLL_S):
                    check_time()
                return connection.recv()
            except (EOFError, OSError):
                return _Death(signal.SIGKILL)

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

    def _connect(self) -> socket.socket:
        if self._is_closed:
            raise UnavailableError("the server is shutting down")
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
            with contextlib.suppress(ProcessLookupError):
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
    loaded = load(*arguments)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while fds := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    control.close()
                    _supervise(loaded, Connection(fds[0]))
                finally:
                    os._exit(0)
            os.close(fds[0])
    os.killpg(0, signal.SIGKILL)


def _supervise(loaded: Any, caller: Connection) -> None:
    """Forks once more: only a job's parent can tell which signal ended it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message = caller.recv_bytes()
    reader, writer = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        caller.close()
        writer.send(_run_job(loaded, *pickle.loads(message)))
        return
    writer.close()
    if caller in wait([caller, reader]):
        os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(EOFError, OSError):
        caller.send_bytes(reader.recv_bytes())
    if os.WIFSIGNALED(status := os.waitpid(pid, 0)[1]):
        caller.send(_Death(os.WTERMSIG(status)))


def _run_job(loaded: Any, job: Callable[[Any], Any], limit_s: float, niceness: int) -> Any:
    os.nice(niceness)
    max_bytes = psutil.Process().memory_info().vms + MAX_COMPILE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Nothing handles this signal, so it ends the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    try:
        return job(loaded)
    except JackstayError as error:
        return error
    except MemoryError:
        os.abort()
    except BaseException as error:  # A panic in Rust is no `Exception`.
        return GuideError(f"the guide cannot be used: {error!r}")
