"""`jackstay export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jackstay.config import ModelSettings
from jackstay.export.options import ExportOptions
from jackstay.launch.options import ServerOptions, Switch

_SETTINGS, _SERVER, _OPTIONS = ModelSettings(), ServerOptions(), ExportOptions()


def export(
    model: str,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("deploy"),
    overwrite: Switch = False,
    settings: ModelSettings = _SETTINGS,
    server: ServerOptions = _SERVER,
    options: ExportOptions = _OPTIONS,
) -> None:
    """Write a Dockerfile, a Compose file and Kubernetes manifests that serve a model.

    It takes the flags of `jackstay serve`, and builds nothing. --host is where Compose publishes
    the ports. No key is written: the files refer to the environment or to a Secret.

    Example: `jackstay export llama-3.1-8b --backend pytorch --tensor-parallel 2`

    Parameters
    ----------
    model
        An alias such as tinyllama, a hub id or a folder.
    output
        The folder to write to.
    overwrite
        Replace files that differ.
    """
    from jackstay.export.container import describe_container
    from jackstay.export.files import describe_next_steps, write_files

    container = describe_container(model, settings, server, options)
    for path in write_files(container, output, overwrite):
        print(f"Wrote {path}")
    print(describe_next_steps(container, output))
