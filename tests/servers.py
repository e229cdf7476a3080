"""Real `jackstay serve` processes for tests."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

JACKSTAY = [sys.executable, "-c", "from jackstay.cli import main; main()"]
SMALL_CPU = ["--backend=cpu", "--threads=1", "--kv-cache-mib=128"]
"""For a server of one test: a large cache takes seconds to set up."""
PORT_FLAGS = ("--http-port", "--grpc-port", "--metrics-port", "--openai-port")


@dataclass
class Server:
    process: subprocess.Popen
    ports: list[int]
    log_file: Path

    def __post_init__(self):
        http, grpc, metrics, openai = self.ports
        self.http_url = f"http://127.0.0.1:{http}"
        self.grpc_url = f"grpc://127.0.0.1:{grpc}"
        self.metrics_url = f"http://127.0.0.1:{metrics}/metrics"
        self.openai_url = f"http://127.0.0.1:{openai}/v1"

    @property
    def log(self):
        """Its stdout and stderr so far."""
        return self.log_file.read_text()

    def wait_for(self, text):
        while text not in self.log:
            assert self.process.poll() is None or text in self.log, self.log
            time.sleep(0.05)


def free_ports(count):
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def port_flags(ports):
    return [f"{flag}={port}" for flag, port in zip(PORT_FLAGS, ports, strict=True)]


def run_jackstay(*args, env=None, cwd=None):
    return subprocess.run(
        [*JACKSTAY, *map(str, args)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
    )


@contextmanager
def serve(folder, *args, env=None, wait=True, wrapper=()):
    """`jackstay serve ARGS` on free ports, with `env` laid over the environment."""
    ports = free_ports(4)
    # A busy test machine is no hang.
    patience = (
        [] if any("--hang-timeout-s" in str(arg) for arg in args) else ["--hang-timeout-s=120"]
    )
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            [*wrapper, *JACKSTAY, "serve", *map(str, args), *port_flags(ports), *patience],
            env={**os.environ, **(env or {})},
            stdout=log,
            stderr=log,
        )
    server = Server(process, ports, folder / "server.log")
    try:
        if wait:
            server.wait_for("Try it:")
        yield server
    finally:
        # Quicker than draining. The server's keeper removes the rest.
        process.kill()
        process.wait()
