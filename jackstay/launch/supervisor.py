"""A server's life: start it, watch it, and end it with nothing left."""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx
import psutil

from jackstay.errors import ServerError, SetupError
from jackstay.frontends.triton.drain import Drain
from jackstay.launch.children import Child
from jackstay.launch.plan import LaunchPlan
from jackstay.launch.probes import Probes
from jackstay.launch.sessions import find_members, is_alive, with_descendant_sessions
from jackstay.launch.summary import summarize
from jackstay.launch.triton import STUB
from jackstay.launch.workspace import Workspace
from jackstay.models.progress import report

_POLL_S = 0.1
_WATCH_INTERVAL_S = 0.5
_PROBE_INTERVAL_S = 2
_GAUGE_LAG_S = 0.25
_EXIT_GRACE_S = 3
_MAX_ZOMBIE_S = 5
_CUT_GRACE_S = 2


@contextmanager
def running(plan: LaunchPlan, workspace: Workspace) -> Iterator["Server"]:
    """A server that has answered a guided request. The end drains it, and a fault kills it."""
    server = Server(plan, workspace)
    try:
        server.wait_until_ready()
        with suppress(KeyboardInterrupt):
            yield server
        server.drain()
    finally:
        server.abort()


def interrupt_on_signals() -> None:
    """Treat SIGTERM and a closed terminal like Ctrl-C, so that all three unwind the stack."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt_once)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _interrupt_once)


def _interrupt_once(*_: object) -> None:
    # Wrappers such as `timeout` send it twice, which must not cut the draining short.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def probe_until_fault(
    name: str, check: Callable[[], None], limit_s: float, is_ending: threading.Event
) -> ServerError | None:
    """Repeat `check` until it reports a fault, or has failed in any other way for `limit_s`."""
    failing_s = 0.0
    while not is_ending.wait(_PROBE_INTERVAL_S):
        try:
            check()
            failing_s = 0
        except ServerError as fault:
            return fault
        except httpx.TimeoutException:
            return ServerError(f"{name} hangs: no answer for {limit_s:g} s.")
        except Exception as error:
            failing_s += _PROBE_INTERVAL_S
            if failing_s >= limit_s:
                return ServerError(f"{name} has failed its probes for {limit_s:g} s: {error!r}")
    return None


class Server:
    def __init__(self, plan: LaunchPlan, workspace: Workspace) -> None:
        self.plan = plan
        self._workspace = workspace
        self._drain = Drain(workspace.drain_file)
        self._probes = Probes(plan, workspace)
        self._faults: queue.SimpleQueue[ServerError] = queue.SimpleQueue()
        self._is_ending = threading.Event()
        self._stubs: list[psutil.Process] = []
        self._limits: dict[str, int] = {}
        workspace.record(
            model=plan.deployment.model if plan.deployment else str(plan.repository),
            http_port=plan.options.http_port,
            drain_timeout_s=plan.options.drain_timeout_s,
        )
        backend_dir = plan.triton.link_backends(workspace.folder / "backends")
        backend_dir = backend_dir and workspace.alias(backend_dir, "backends")
        aliased = replace(plan, repository=workspace.alias(plan.repository, "models"))
        self._triton = Child(
            "Triton",
            aliased.triton_command(workspace, backend_dir),
            workspace,
            plan.triton_environment(workspace),
            # Python models import from the current folder, so ours get a safe one. A repository
            # that jackstay did not write may hold paths relative to the user's.
            cwd=plan.repository if plan.deployment else None,
            hide_cpu_noise=plan.triton.is_from_wheel and not plan.options.verbose,
        )
        command, env = plan.gateway_command(workspace), plan.gateway_environment()
        self._gateway = Child("The gateway", command, workspace, env)
        self._children = [self._triton, self._gateway]

    def wait_until_ready(self) -> None:
        limit_s = self.plan.options.load_timeout_s
        deadline = time.monotonic() + limit_s
        dead_since: dict[int, float] = {}
        while not self._probes.is_ready():
            for child in self._children:
                if not child.is_running:
                    raise SetupError(f"{child.describe_exit()} The cause:\n{child.find_cause()}")
            # Triton waits for ever on a stub that crashed as it started, which stays a zombie.
            now = time.monotonic()
            dead_since = {pid: dead_since.get(pid, now) for pid in self._find_dead_stubs()}
            if now - min(dead_since.values(), default=now) > _MAX_ZOMBIE_S:
                cause = self._triton.find_cause()
                raise SetupError(f"A model's process crashed as it started. The log:\n{cause}")
            if now > deadline:
                raise SetupError(
                    f"The model did not load in {limit_s:g} s. Raise --load-timeout-s."
                )
            time.sleep(_POLL_S)
        self._workspace.adopt(with_descendant_sessions([self._triton.process.pid]))
        if self.plan.deployment:
            self._stubs = self._find(STUB)
            self._limits = self._probes.prove_guides()

    def summarize(self) -> str:
        return summarize(self.plan, self._limits)

    def watch(self) -> None:
        """Block until a process dies or hangs, and raise `ServerError` to say which."""
        self._keep_probing("Triton or its runtime", self._probes.check_triton)
        self._keep_probing(self._gateway.name, self._probes.check_gateway)
        while True:
            try:
                fault = self._faults.get(timeout=_WATCH_INTERVAL_S)
            except queue.Empty:
                fault = None
            if fault := self._find_death() or fault:
                raise fault

    def drain(self) -> None:
        self._is_ending.set()
        limit_s = self.plan.options.drain_timeout_s
        deadline = time.monotonic() + limit_s
        with suppress(OSError):  # the terminal may be gone
            report(f"Stopping. Requests in flight have {limit_s:g} s; Ctrl-C ends them now.")
        self._drain.begin()
        try:
            self._stop_triton(deadline)
        finally:
            # Our models now fail what is left, with an error that says why.
            self._drain.expire()
            if self.plan.deployment:
                self._wait_until_idle(time.monotonic() + _CUT_GRACE_S)
        self._triton.kill()
        # Slow clients may still be reading their replies.
        self._gateway.process.terminate()
        self._gateway.wait(deadline - time.monotonic())

    def abort(self) -> None:
        """End Triton first: the gateway then tells its clients that their requests failed."""
        self._is_ending.set()
        self._triton.kill()
        self._gateway.process.terminate()
        self._gateway.wait(_EXIT_GRACE_S)
        self._gateway.kill()

    def _stop_triton(self, deadline: float) -> None:
        # SIGTERM makes Triton refuse new requests, and our model sends some to the internal one.
        if self.plan.internal_model:
            self._wait_until_idle(deadline)
        self._terminate_leader()
        # Triton exits once it is done, but also waits for streams that idle clients keep open.
        # Only our own models say when they are done.
        if self.plan.has_other_models:
            self._triton.wait(deadline - time.monotonic())
        self._wait_until_idle(deadline)
        self._triton.wait(min(_EXIT_GRACE_S, deadline - time.monotonic()))

    def _wait_until_idle(self, deadline: float) -> None:
        """The queue's gauge is published with a delay, so it must read 0 twice."""
        num_idle = 0
        while num_idle < 2 and self._triton.is_running and time.monotonic() < deadline:
            self._triton.wait(_GAUGE_LAG_S)
            num_idle = num_idle + 1 if self._probes.is_idle() else 0

    def _keep_probing(self, name: str, check: Callable[[], None]) -> None:
        def probe() -> None:
            limit_s = self.plan.options.hang_timeout_s
            if fault := probe_until_fault(name, check, limit_s, self._is_ending):
                self._faults.put(fault)

        threading.Thread(target=probe, daemon=True).start()

    def _find_death(self) -> ServerError | None:
        for child in self._children:
            if not child.is_running:
                return ServerError(child.describe_exit())
        if not all(map(is_alive, self._stubs)):
            return ServerError("The runtime's process died.")
        return None

    def _terminate_leader(self) -> None:
        """Signal rank 0 itself: mpirun would kill every rank within a second."""
        leaders = self._find(self.plan.triton.program.name) if self.plan.uses_mpirun else []
        for process in leaders:
            with suppress(psutil.Error):
                if f"--grpc-port={self.plan.options.grpc_port}" in process.cmdline():
                    return process.terminate()
        return self._triton.process.terminate()

    def _find(self, program: str) -> list[psutil.Process]:
        """Triton's processes that run this program."""
        found = []
        for process in find_members([self._triton.process.pid]):
            with suppress(psutil.Error):
                if process.name() == program:
                    found.append(process)
        return found

    def _find_dead_stubs(self) -> list[int]:
        with suppress(psutil.Error):
            family = psutil.Process(self._triton.process.pid).children(recursive=True)
            # A dead process keeps only the first 15 characters of its name.
            return [p.pid for p in family if not is_alive(p) and p.name() == STUB[:15]]
        return []
