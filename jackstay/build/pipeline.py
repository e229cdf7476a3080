"""From a model's name to everything that its backend loads."""

from dataclasses import dataclass
from pathlib import Path

from jackstay.build import tokenizer_info
from jackstay.build.backends import choose_backend, require_tensorrt_llm
from jackstay.build.cache import Recipe, build_once, is_built
from jackstay.build.checkpoint import Checkpoint
from jackstay.build.cpu_plan import plan_cpu_engine
from jackstay.build.options import Backend, BuildOptions
from jackstay.build.plan import Plan, choose_seq_len
from jackstay.build.progress import report
from jackstay.build.sources import fetch_checkpoint, with_weights
from jackstay.tokenizer import Tokenizer


@dataclass(frozen=True)
class Build:
    backend: Backend
    checkpoint: Checkpoint
    engine_dir: Path | None
    """None for `pytorch`, which loads the checkpoint."""
    tokenizer_info: Path | None = None


def build(model: str | Path, options: BuildOptions) -> Build:
    """Fetch and build what the cache lacks."""
    checkpoint = fetch_configs(model, options)
    backend = choose_backend(checkpoint, options)
    choose_seq_len(checkpoint, options)
    plan = plan_engine(checkpoint, backend, options)
    if backend != "cpu":
        require_tensorrt_llm(backend, checkpoint)
    if plan is None:
        return Build(backend, with_weights(checkpoint), None)
    info = None if backend == "cpu" else build_tokenizer_info(checkpoint)
    if not is_built(plan.recipe):
        with_weights(checkpoint)
        report(f"Building {checkpoint.name} in {plan.recipe.folder}")
    return Build(backend, checkpoint, build_once(plan.recipe, plan.make), info)


def fetch_configs(model: str | Path, options: BuildOptions) -> Checkpoint:
    return fetch_checkpoint(model, False, options.revision, options.trust_remote_code)


def plan_engine(checkpoint: Checkpoint, backend: Backend, options: BuildOptions) -> Plan | None:
    return plan_cpu_engine(checkpoint, options)


def build_tokenizer_info(checkpoint: Checkpoint) -> Path:
    def make(output: Path, _scratch: Path) -> None:
        tokenizer = Tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
        tokenizer_info.write_tokenizer_info(tokenizer_info.describe_tokenizer(tokenizer), output)

    recipe = Recipe(
        kind="tokenizer-info",
        model=checkpoint.hub_id or checkpoint.name,
        revision=checkpoint.tokenizer_revision,
        settings={"format": tokenizer_info.FORMAT},
    )
    return build_once(recipe, make) / tokenizer_info.FILE_NAME
