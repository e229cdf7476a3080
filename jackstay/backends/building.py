"""From a model's configs to the files that its backend loads."""

from dataclasses import dataclass, replace
from pathlib import Path

from jackstay.backends.base import Backend, BuildPlan
from jackstay.config import BuildOptions
from jackstay.errors import SetupError
from jackstay.models.cache import build_once, is_built
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report
from jackstay.models.sources import fetch_checkpoint, fetch_weights


@dataclass(frozen=True)
class Build:
    checkpoint: Checkpoint
    engine_dir: Path | None
    """None for a backend that loads the checkpoint."""


def fetch_configs(model: str | Path, options: BuildOptions) -> Checkpoint:
    return fetch_checkpoint(model, False, options.revision, options.trust_remote_code)


def build(backend: Backend, checkpoint: Checkpoint, options: BuildOptions) -> Build:
    """Fetch and build what the cache lacks. The checks come before the weights' download."""
    backend.check_installed(checkpoint)
    backend.check_model(checkpoint, options)
    if checkpoint.adapter:  # The engine is planned for the merged checkpoint.
        checkpoint = fetch_weights(checkpoint)
    if (plan := backend.plan_build(checkpoint, options)) is None:
        fetch_weights(checkpoint)
        return Build(checkpoint, None)
    if not is_built(plan.recipe):
        plan.preflight()
        fetch_weights(checkpoint)
        _build_engine(plan, checkpoint)
    return Build(checkpoint, plan.recipe.folder)


def _build_engine(plan: BuildPlan, checkpoint: Checkpoint) -> None:
    def make(output: Path, scratch: Path) -> None:
        report(f"Building {checkpoint.name} in {plan.recipe.folder}")
        plan.make(output, scratch)
        # `revision` is cached, and a copy of the checkpoint reads the disk again.
        if replace(checkpoint).revision != plan.recipe.revision:
            raise SetupError(f"{checkpoint.folder} changed during the build. Build it again.")

    build_once(plan.recipe, make)
