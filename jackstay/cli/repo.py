"""`jackstay repo`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jackstay.config import ModelSettings, to_flags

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
    from jackstay.backends.prepare import prepare
    from jackstay.launch.triton import list_triton_backends
    from jackstay.repository.render import check_output, write_repository
    from jackstay.repository.summary import summarize

    output = output.expanduser()
    check_output(output)
    deployment = prepare(model, settings, list_triton_backends())
    write_repository(deployment, output)
    print(summarize(deployment, output, [model, *to_flags(settings)]))
