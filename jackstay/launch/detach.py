"""Leaving a server in the background once it is ready."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from jackstay.errors import JackstayError, SetupError

Announce = Callable[[str], None]


def detach(serve: Callable[[Announce], None], log: TextIO) -> str:
    """Run `serve` in a process of its own, and return what it announces or raise its failure."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        os.close(reader)
        os._exit(_run_child(serve, log, writer))
    os.close(writer)
    try:
        with os.fdopen(reader) as pipe:
            outcome = json.loads(pipe.readline() or "{}")
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
        raise
    if "ready" not in outcome:
        os.waitpid(pid, 0)
        raise SetupError(f"{outcome.get('error', 'The server ended.')}\nIts log is {log.name}")
    return outcome["ready"]


def _run_child(serve: Callable[[Announce], None], log: TextIO, writer: int) -> int:
    def tell(**outcome: str) -> None:
        with suppress(BrokenPipeError):
            os.write(writer, f"{json.dumps(outcome)}\n".encode())

    # A caller that reads our output to its end must not wait for the server.
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        serve(lambda summary: tell(ready=summary))
    except JackstayError as error:
        print(f"error: {error}", file=log, flush=True)
        tell(error=str(error))
    except BaseException:
        traceback.print_exc()
    else:
        return 0
    return 1
