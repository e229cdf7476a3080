"""A supervised process and its log."""

import re
import signal
import subprocess
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from jackstay.launch.private_files import start_with_private_files
from jackstay.launch.sessions import kill_sessions
from jackstay.launch.workspace import Workspace
from jackstay.models.progress import report

# What Triton says of a missing GPU, and the signals that the supervisor reports itself.
_CPU_NOISE = re.compile(
    r"CudaDriverHelper has not been|CUDA (memory pool|driver version)|[Pp]inned (system )?memory"
    r"|NVML|DCGM|PyTorch was not found|^Signal \(15\)|^$"
)
# Triton's HTTP library warns that a Unix socket lacks an option of TCP.
_SOCKET_NOISE = "NODELAY NOT SUPPORTED"
_TRITON_ERROR = re.compile(r"^E\d{4} .*?\] \"?(.*?)\"?$")
_LOAD_FAILURE = re.compile(r"failed to load '.*?' version \d+: (?:Internal: )?(?:SetupError: )?")


class Child:
    def __init__(
        self,
        name: str,
        command: list[str],
        workspace: Workspace,
        env: dict[str, str],
        cwd: Path | None = None,
        hide_cpu_noise: bool = False,
    ) -> None:
        self.name = name
        self._hide_cpu_noise = hide_cpu_noise
        # In a session of its own, Ctrl-C reaches the supervisor alone, which decides the order.
        self.process = start_with_private_files(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        workspace.adopt([self.process.pid])
        self._log: deque[str] = deque(maxlen=1000)
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def wait(self, timeout_s: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(timeout_s, 0))

    def kill(self) -> None:
        kill_sessions([self.process.pid])
        self._relay.join(1)

    def describe_exit(self) -> str:
        status = self.process.wait()
        if status < 0:
            hint = " Memory may have run out." if status == -signal.SIGKILL else ""
            return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
        return f"{self.name} exited with status {status}."

    def find_cause(self) -> str:
        """The part of the log that says why the process failed to start."""
        self.kill()
        errors = [found[1] for line in self._log if (found := _TRITON_ERROR.match(line))]
        for error in errors:
            if failure := _LOAD_FAILURE.match(error):
                message = error[failure.end() :].replace("\\n", "\n").replace('\\"', '"')
                return message.partition("\n\nAt:")[0]
        return "\n".join(errors[:3] or list(self._log)[-5:])

    def _relay_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in map(str.rstrip, output):
                is_noise = _SOCKET_NOISE in line or (
                    self._hide_cpu_noise and _CPU_NOISE.search(line)
                )
                if not is_noise:
                    self._log.append(line)
                    with suppress(OSError):  # nobody reads our output any more
                        report(line)
