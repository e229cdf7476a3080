#!/usr/bin/env python3
"""Launch Triton on a model repository, with the flags of NVIDIA's script of this name.

Unlike that script, it checks the repository and the machine first, listens on loopback unless
told otherwise, and returns only once the server is ready. `jackstay stop` ends the server.
"""

import argparse
import sys
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import TextIO

if not find_spec("jackstay"):
    run_path(f"{Path(__file__).resolve().parents[1]}/scripts/setup_venv.py")["enter_venv"]()

from platformdirs import user_log_path
from pydantic import ValidationError

from jackstay.errors import JackstayError, SetupError
from jackstay.launch.detach import detach
from jackstay.launch.options import ServerOptions
from jackstay.launch.plan import LaunchPlan
from jackstay.launch.serve import plan_launch, serve_plan
from jackstay.launch.supervisor import interrupt_on_signals

UNSUPPORTED_FLAGS = {
    "--multi-model": "start one server for each model",
    "--disable-spawn-processes": "start one server for each model",
    "--multimodal_gpu0_cuda_mem_pool_bytes": "it serves text models",
    "--trtllm_llmapi_launch": "for several machines, use `jackstay serve --nodes`",
}


def parse_flags() -> argparse.Namespace:
    """A flag whose `dest` is a field of `ServerOptions` sets that field."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model_repo", type=Path, default=Path("model_repository"))
    add("--world_size", type=int, help="default: the engine's")
    add("--tritonserver", help="default: the system's, else the one in NVIDIA's wheel")
    for name in ("http", "grpc", "metrics"):
        add(f"--{name}_port", type=int)
    add("--openai_port", type=int, help="also start the OpenAI API, on this port")
    add("--host", help="default: 127.0.0.1")
    add("--allow-no-key", action="store_true", help="listen beyond loopback without an API key")
    add("--allow-admin", action="store_true", help="open Triton's administrative endpoints")
    add("--allowed-hosts", help="further names, such as a proxy's, with commas between")
    add("--allowed-origins", help="web pages that may call the server, with commas between")
    add("--max-body-mib", type=int, help="the largest request; default: 16")
    add("--foreground", action="store_true", help="stay until the server ends, for containers")
    add("--exit_timeout", dest="drain_timeout_s", type=float, help="seconds to finish requests")
    add("--tensorrt_llm_model_name", default="tensorrt_llm", help="what ranks above 0 load")
    add("--log", dest="verbose", action="store_true", help="write a verbose log to --log-file")
    add("--log-file", type=Path, default=Path("triton_log.txt"))
    add("--no-mpi", action="store_true", help="one rank never needs MPI here")
    add("--oversubscribe", action="store_true")
    add("-f", "--force", action="store_true", help="no effect: servers can run side by side")
    flags, unknown = parser.parse_known_args()
    if unknown:
        flag = unknown[0].partition("=")[0]
        advice = UNSUPPORTED_FLAGS.get(flag, "see --help")
        parser.error(f"jackstay does not support {flag}: {advice}")
    return flags


def make_plan(flags: argparse.Namespace) -> LaunchPlan:
    given = {name: getattr(flags, name, None) for name in ServerOptions.model_fields}
    try:
        options = ServerOptions.model_validate(
            {name: value for name, value in given.items() if value is not None}
            | {"openai": flags.openai_port is not None}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        raise SetupError(f"{fault['loc'][0]} is {fault['input']}: {fault['msg']}.") from error
    plan = plan_launch(flags.model_repo, options, flags.world_size, flags.tritonserver)
    if flags.no_mpi and plan.uses_mpirun:
        raise SetupError(f"--no-mpi needs a world size of 1, and the model's is {plan.world_size}.")
    return replace(
        plan,
        worker_models=tuple(flags.tensorrt_llm_model_name.split(",")),
        mpirun_flags=("--oversubscribe",) if flags.oversubscribe else (),
        triton_flags=("--log-verbose=3",) if flags.verbose else (),
    )


def open_log(path: Path) -> TextIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        if path.is_file():  # Triton's verbose log holds prompts.
            path.chmod(0o600)
        return path.open("w")
    except OSError as error:
        raise SetupError(f"Cannot write the server's log: {error}") from error


def main() -> None:
    flags = parse_flags()
    interrupt_on_signals()
    plan = make_plan(flags)
    port = plan.options.http_port
    if flags.foreground:
        with redirect_stderr(open_log(flags.log_file) if flags.verbose else sys.stderr):
            serve_plan(plan, partial(print, flush=True))
    else:
        log_file = flags.log_file if flags.verbose else user_log_path("jackstay") / f"{port}.log"
        with open_log(log_file) as log:
            print(detach(partial(serve_plan, plan), log))
        print(f"Its log is {log_file}\nStop it with: jackstay stop --http-port {port}")


if __name__ == "__main__":
    try:
        main()
    except JackstayError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
