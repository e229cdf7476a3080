"""`jackstay build`."""

from jackstay.build import pipeline
from jackstay.build.options import BuildOptions


def build(model: str, /, *, options: BuildOptions = BuildOptions()) -> None:
    """Download a model, build its engine in the cache and print the engine's folder.

    Example: `jackstay build tinyllama --backend cpp --tensor-parallel 2 --dry-run`

    Parameters
    ----------
    model
        An alias such as tinyllama, a hub id or a folder.
    """
    built = pipeline.build(model, options)
    print(built.engine_dir or built.checkpoint.folder)
