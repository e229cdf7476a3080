"""The build of the `cpu` backend."""

from pathlib import Path

from jackstay.backends.build_plan import Plan, choose_seq_len, refuse_options
from jackstay.backends.openvino import stored_engine
from jackstay.config import BuildOptions
from jackstay.errors import SetupError
from jackstay.models.cache import Recipe
from jackstay.models.checkpoint import Checkpoint


def plan_cpu_engine(checkpoint: Checkpoint, options: BuildOptions) -> Plan:
    precision = choose_precision(options)
    try:
        stored_engine.check_supported(checkpoint.config)
    except KeyError as key:
        raise SetupError(f"{checkpoint.folder / 'config.json'} lacks {key}.") from key
    choose_seq_len(checkpoint, options)

    def make(output: Path, scratch: Path) -> None:
        checkpoint.link_into(scratch / "checkpoint")
        try:
            stored_engine.export_engine(scratch / "checkpoint", output, precision)
        except ModuleNotFoundError as error:
            raise SetupError(
                f"The cpu backend needs {error.name}. Install jackstay with its `cpu` extra."
            ) from error

    recipe = Recipe(
        kind="openvino",
        model=checkpoint.hub_id or checkpoint.name,
        revision=checkpoint.revision,
        settings={"format": stored_engine.ENGINE_FORMAT, "precision": precision},
    )
    return Plan(recipe, [f"export the weights for OpenVINO as {precision}"], make)


def choose_precision(options: BuildOptions) -> stored_engine.Precision:
    if options.world_size > 1:
        raise SetupError("--tensor-parallel and --pipeline-parallel need a GPU backend.")
    refuse_options(options, ["max_num_tokens", "calibration_dataset"], "it is for GPU backends")
    if options.dtype not in ("auto", "float32"):
        raise SetupError(f"The cpu backend has no --dtype {options.dtype}; it has float32.")
    match options.quantization or ("int8" if options.dtype == "auto" else "none"):
        case "int8":
            return "int8"
        case "none":
            return "float32"
        case other:
            raise SetupError(
                f"The cpu backend has no --quantization {other}; it has int8 and none."
            )
