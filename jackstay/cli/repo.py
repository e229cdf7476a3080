"""`jackstay repo`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jackstay.repository.prepare import ModelSettings, prepare

_DEFAULTS = ModelSettings()
# Only a checkout has it.
_LAUNCHER = Path(__file__).parents[2] / "scripts" / "launch_triton_server.py"


def repo(
    model: str,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("model_repository"),
    settings: ModelSettings = _DEFAULTS,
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
    if _LAUNCHER.exists():
        launch = [sys.executable, str(_LAUNCHER), "--world_size", str(deployment.world_size)]
        launch += ["--model_repo", str(output.absolute())]
    else:
        launch = ["jackstay", "serve", model, *settings.to_flags()]
    print(f"Launch it with:\n  {shlex.join(launch)}")
