"""Checks of a user's options that several backends share."""

from collections.abc import Iterable

from pydantic import BaseModel

from jackstay.config import BuildOptions
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint

_VOCABULARY_PADDING = 512
"""A converter may round a vocabulary up to a multiple of as many tokens."""


def choose_seq_len(checkpoint: Checkpoint, options: BuildOptions) -> int:
    context_len = checkpoint.context_len
    if not (max_seq_len := options.max_seq_len or context_len):
        raise SetupError(f"{checkpoint.name} does not state its context. Pass --max-seq-len.")
    if context_len and max_seq_len > context_len:
        raise SetupError(
            f"--max-seq-len {max_seq_len} is above the context of {checkpoint.name}, {context_len}."
        )
    return max_seq_len


def refuse_options(options: BaseModel, names: Iterable[str], reason: str) -> None:
    """Raise if one of these options is not at its default."""
    for name in names:
        if (value := getattr(options, name)) != type(options).model_fields[name].default:
            flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
            raise SetupError(f"{flag} cannot be used: {reason}.")


def refuse_tensorrt_options(options: BuildOptions) -> None:
    """For the backends that run on one device, under our own scheduler."""
    if options.world_size > 1:
        raise SetupError(
            "--tensor-parallel and --pipeline-parallel need a GPU backend of TensorRT-LLM: "
            "cpp, python or pytorch."
        )
    refuse_options(options, ["max_num_tokens", "calibration_dataset"], "it is for TensorRT-LLM")
    refuse_options(options, ["max_beam_width"], "only TensorRT engines need it for beams")


def check_engine_vocabulary(engine_size: int, checkpoint: Checkpoint) -> None:
    size = checkpoint.text_config.get("vocab_size")
    if size and not size <= engine_size <= size + -size % _VOCABULARY_PADDING:
        raise SetupError(
            f"The engine in --engine-dir has {engine_size} tokens, and {checkpoint.name} has "
            f"{size}. Name the model from which the engine was built."
        )
