"""The commands that take a user from a model to a running server, run as they are typed."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.servers import free_ports

ROOT = Path(__file__).parents[2]


def type_in(line, env=None, check=True):
    """Run a shell line in the checkout, with this Python's environment activated."""
    env = os.environ | (env or {})
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    done = subprocess.run(line, shell=True, cwd=ROOT, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), f"{line}\n{done.stdout}\n{done.stderr}"
    return done


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def follow_chain(folder, model, backend, num_gpus, env):
    """`make engine`, the launch line that it prints, and in the end the line that stops it."""
    env = env | {"XDG_STATE_HOME": str(folder)}
    variables = {"MODEL": model, "BACKEND": backend, "OUTPUT": folder / "repository"}
    variables |= {"ARGS": f"--tensor-parallel {num_gpus}"} if num_gpus > 1 else {}
    variables |= {"ARGS": "--max-beam-width 3"} if num_gpus == 1 else {}
    variables |= {"ARGS": "--threads 1 --kv-cache-mib 128"} if backend == "cpu" else {}
    words = [f"{name}={value}" for name, value in {**variables, "VENV": sys.prefix}.items()]
    # `-o setup` keeps make from installing into the environment that runs the tests.
    built = type_in(shlex.join(["make", "-o", "setup", "engine", *words]), env)
    launch_line = next(line for line in built.stdout.splitlines() if "launch_triton" in line)

    http, grpc, metrics, openai = free_ports(4)
    ports = f"--http_port {http} --grpc_port {grpc} --metrics_port {metrics} --openai_port {openai}"
    launched = type_in(f"{launch_line} {ports}", env)
    try:
        yield SimpleNamespace(
            launch_line=launch_line,
            is_up=lambda: is_listening(http),
            log_file=Path(re.search("Its log is (.+)", launched.stdout)[1]),
            http_url=f"http://127.0.0.1:{http}",
            grpc_url=f"grpc://127.0.0.1:{grpc}",
            metrics_url=f"http://127.0.0.1:{metrics}/metrics",
            openai_url=f"http://127.0.0.1:{openai}/v1",
        )
    finally:
        if is_listening(http):
            type_in(launched.stdout.partition("Stop it with: ")[2], env)
