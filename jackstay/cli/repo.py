"""`jackstay repo`."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jackstay.repository.prepare import ModelSettings, prepare

_LAUNCHER = Path(__file__).parents[2] / "scripts" / "launch_triton_server.py"


def repo(
    model: str,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("model_repository"),
    settings: ModelSettings = ModelSettings(),
) -> None:
    """Build a model and write its Triton model repository.

    Example: `jackstay repo tinyllama --backend cpp --output model_repository`

    Parameters
    ----------
    model
        An alias such as tinyllama, a hub id or a folder.
    output
        A new or empty folder, or a repository that jackstay wrote.
    """
    from jackstay.repository.render import check_output, write_repository

    check_output(output)
    deployment = prepare(model, settings)
    write_repository(deployment, output)
    print(f"Model repository: {output.absolute()}")
    print(f"Checkpoint:       {deployment.checkpoint_dir}")
    if deployment.engine_dir:
        print(f"Engine:           {deployment.engine_dir}")
    launch = ["--world_size", str(deployment.world_size), "--model_repo", str(output.absolute())]
    print(f"Launch it with:\n  {shlex.join(['python3', str(_LAUNCHER), *launch])}")
