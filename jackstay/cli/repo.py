"""`jackstay repo`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jackstay.backends.prepare import ModelSettings, prepare

_DEFAULTS = ModelSettings()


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
    from jackstay.repository.summary import summarize

    output = output.expanduser()
    check_output(output)
    deployment = prepare(model, settings)
    write_repository(deployment, output)
    print(summarize(deployment, output, [model, *settings.to_flags()]))
