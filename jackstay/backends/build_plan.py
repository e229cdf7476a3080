"""What a build will do, worked out from a model's configs before any weights are fetched."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jackstay.config import BuildOptions
from jackstay.errors import SetupError
from jackstay.models.cache import Recipe
from jackstay.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    steps: list[str]
    make: Callable[[Path, Path], None]
    """Does the steps, given an output and a scratch folder."""


def choose_seq_len(checkpoint: Checkpoint, options: BuildOptions) -> int:
    context_len = checkpoint.context_len
    if not (max_seq_len := options.max_seq_len or context_len):
        raise SetupError(f"{checkpoint.name} does not state its context. Pass --max-seq-len.")
    if context_len and max_seq_len > context_len:
        raise SetupError(
            f"--max-seq-len {max_seq_len} is above the context of {checkpoint.name}, {context_len}."
        )
    return max_seq_len


def refuse_options(options: BuildOptions, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(options, name) != type(options).model_fields[name].default:
            raise SetupError(f"--{name.replace('_', '-')} cannot be used: {reason}.")
