"""`jackstay build`."""

from typing import Annotated

from cyclopts import Parameter

from jackstay.config import BuildOptions

_DEFAULTS = BuildOptions()


def build(
    model: str,
    /,
    *,
    dry_run: Annotated[bool, Parameter(negative="")] = False,
    options: BuildOptions = _DEFAULTS,
) -> None:
    """Download a model, build its engine in the cache and print the engine's folder.

    Example: `jackstay build tinyllama --backend cpp --tensor-parallel 2 --dry-run`

    Parameters
    ----------
    model
        An alias such as tinyllama, a hub id or a folder.
    dry_run
        Print the plan and a memory estimate. It needs no GPU and fetches no weights.
    """
    from jackstay.backends import building
    from jackstay.backends.choice import choose_backend
    from jackstay.backends.dry_run import describe_build
    from jackstay.launch.triton import list_triton_backends

    checkpoint = building.fetch_configs(model, options)
    if dry_run:
        print(describe_build(checkpoint, options, list_triton_backends()))
    else:
        backend = choose_backend(options.backend, checkpoint, None, list_triton_backends())
        built = building.build(backend, checkpoint, options)
        print(built.engine_dir or built.checkpoint.folder)
