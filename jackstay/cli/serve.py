"""`jackstay serve` and `jackstay stop`."""

from typing import Annotated

from cyclopts import Parameter

from jackstay.config import ModelSettings
from jackstay.launch.options import ServerOptions

_SETTINGS, _OPTIONS = ModelSettings(), ServerOptions()


def serve(
    model: str,
    /,
    *,
    settings: ModelSettings = _SETTINGS,
    options: ServerOptions = _OPTIONS,
) -> None:
    """Build a model and serve it on Triton until Ctrl-C or SIGTERM.

    `JACKSTAY_API_KEY` or `JACKSTAY_API_KEY_FILE` holds the keys, one a line, that clients may send.

    Example: `jackstay serve smollm2-360m`

    Parameters
    ----------
    model
        An alias such as tinyllama, a hub id or a folder.
    """
    from jackstay.launch.serve import serving
    from jackstay.launch.supervisor import interrupt_on_signals

    interrupt_on_signals()
    with serving(model, settings, options) as server:
        print(server.summarize(), flush=True)
        server.watch()


def stop(
    *,
    http_port: int | None = None,
    every: Annotated[bool, Parameter(name="--all", negative="")] = False,
) -> None:
    """Let a server finish its requests, and stop it.

    Example: `jackstay stop --http-port 8000`

    Parameters
    ----------
    http_port
        The HTTP port of the server to stop. Needed when several are running.
    every
        Stop all of your servers on this machine.
    """
    from jackstay.launch.stop import stop_servers

    stopped = stop_servers(http_port, every)
    for description in stopped:
        print(f"Stopped {description}")
    if not stopped:
        print(f"No server is running{f' on HTTP port {http_port}' if http_port else ''}.")
