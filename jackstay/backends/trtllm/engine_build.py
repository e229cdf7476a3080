"""The build of the `cpp` and `python` backends: convert the checkpoint, then `trtllm-build`."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from jackstay.backends.base import BuildPlan
from jackstay.backends.gpus import Gpu, visible_gpus
from jackstay.backends.options import choose_seq_len, refuse_options
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.convert import Conversion
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.gpu_memory import check_build_fits, read_dtype
from jackstay.backends.trtllm.tokenizer_info import build_tokenizer_info
from jackstay.config import DEFAULT_BATCH_SIZE, BuildOptions, Dtype, to_flags
from jackstay.errors import SetupError
from jackstay.models.cache import Recipe, cache_dir, hash_of, remember
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report

_DEFAULT_NUM_TOKENS = 8192
_CONVERTED = "checkpoint"


def require_engine_builder(checkpoint: Checkpoint) -> None:
    if (version := machine.tensorrt_llm_version()) is None:
        raise machine.not_installed(
            "Building an engine needs TensorRT-LLM, which is not installed."
        )
    if obstacle := find_engine_obstacle(checkpoint, version):
        raise SetupError(f"No engine can be built: {obstacle}. Use --backend pytorch.")


def find_engine_obstacle(checkpoint: Checkpoint | None, version: str) -> str | None:
    """Why this release of TensorRT-LLM cannot build an engine for this model, or for any."""
    if not machine.has_engines(version):
        return f"engines are gone from TensorRT-LLM 1.3 and later, and {version} is installed"
    if checkpoint is None:
        return None
    if checkpoint.is_quantized:
        return f"{checkpoint.name} is already quantized"
    probe = _converter_arguments("probe", checkpoint)
    key = hash_of([version, checkpoint.config, checkpoint.trust_remote_code])
    verdict = remember(cache_dir() / "converters" / key, lambda: machine.ask_python(*probe))
    if verdict == "needs-code":
        raise checkpoint.remote_code_error()
    if verdict != "yes":
        return f"TensorRT-LLM {version} has no engine for {checkpoint.architecture}"
    return None


def check_engine_options(checkpoint: Checkpoint, options: BuildOptions) -> None:
    """Working out the flags of the two programs refuses the options that they cannot take."""
    _derive_flags(checkpoint, options, _plan_conversion(checkpoint, options))


def plan_engine_build(checkpoint: Checkpoint, options: BuildOptions) -> BuildPlan:
    conversion = _plan_conversion(checkpoint, options)
    flags = _derive_flags(checkpoint, options, conversion)
    gpus = visible_gpus()
    if gpus:
        _check_gpu(gpus[0], conversion)

    # Output paths are relative to the scratch folder. If a build is killed and its child lives on,
    # the child then cannot write into the folder that the next build makes under the same name.
    convert = [sys.executable, *_converter_arguments("run", checkpoint)]
    convert += [_CONVERTED, *to_flags(conversion)]
    build = ["trtllm-build", "--checkpoint_dir", _CONVERTED, "--output_dir", "output"]
    workers = max(1, min(conversion.world_size, len(gpus)))
    for name, value in {**flags, "workers": workers}.items():
        build += [f"--{name}", str(value)]

    def preflight() -> None:
        check_build_fits(checkpoint, options)
        build_tokenizer_info(checkpoint)

    def make(output: Path, scratch: Path) -> None:
        builder = _find_builder()
        _run("Converting the checkpoint", convert, scratch)
        _run("Building the engine", [builder, *build[1:]], scratch)
        EngineConfig.read(output).check_servable(output)

    recipe = Recipe(
        kind="tensorrt",
        model=checkpoint.hub_id or checkpoint.name,
        revision=checkpoint.revision,
        settings=conversion.model_dump(exclude_defaults=True) | flags,
        tensorrt_llm=machine.tensorrt_llm_version(),
        tensorrt=machine.installed_version("tensorrt"),
        gpu=gpus[0].name if gpus else None,
    )
    steps = [shlex.join(convert), shlex.join(build)]
    missing = f"needs TensorRT-LLM 1.2 or older, as in {machine.CONTAINER}"
    return BuildPlan(recipe, steps, make, preflight, None if recipe.tensorrt_llm else missing)


def check_parallelism(checkpoint: Checkpoint, options: BuildOptions) -> None:
    config = checkpoint.text_config
    if (asked := options.tensor_parallel) and (heads := config.get("num_attention_heads")):
        kv_heads = config.get("num_key_value_heads") or heads
        sizes = [
            size
            for size in range(1, heads + 1)
            if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
        ]
        if asked not in sizes:
            raise SetupError(
                f"--tensor-parallel {asked} does not divide the {heads} attention heads and "
                f"{kv_heads} KV heads of {checkpoint.name}. Use {', '.join(map(str, sizes))}, or "
                "--pipeline-parallel."
            )
    layers = config.get("num_hidden_layers")
    if layers and (options.pipeline_parallel or 1) > layers:
        raise SetupError(f"--pipeline-parallel is above the {layers} layers of {checkpoint.name}.")


def _converter_arguments(command: str, checkpoint: Checkpoint) -> list[str]:
    trust = ["--trust-remote-code"] if checkpoint.trust_remote_code else []
    return ["-m", "jackstay.backends.trtllm.convert", command, *trust, str(checkpoint.folder)]


def _plan_conversion(checkpoint: Checkpoint, options: BuildOptions) -> Conversion:
    dataset = options.calibration_dataset
    conversion = Conversion(
        dtype=_choose_dtype(checkpoint, options),
        quantization=options.quantization or "none",
        tensor_parallel=options.tensor_parallel or 1,
        pipeline_parallel=options.pipeline_parallel or 1,
        calibration_dataset=dataset and _locate_dataset(dataset),
    )
    if not conversion.needs_calibration:
        refuse_options(options, ["calibration_dataset"], "only fp8 and awq are calibrated")
    if conversion.dtype == "float32" and conversion.quantization != "none":
        raise SetupError("--quantization needs --dtype float16 or bfloat16.")
    return conversion


def _locate_dataset(dataset: str) -> str:
    return str(Path(dataset).resolve()) if Path(dataset).exists() else dataset


def _choose_dtype(checkpoint: Checkpoint, options: BuildOptions) -> Dtype:
    """Llama takes float16, as in NVIDIA's recipe. Other bfloat16 models may overflow in it."""
    if options.dtype != "auto":
        return options.dtype
    is_llama = checkpoint.text_config.get("model_type") == "llama"
    return "bfloat16" if read_dtype(checkpoint) == "bfloat16" and not is_llama else "float16"


def _derive_flags(
    checkpoint: Checkpoint, options: BuildOptions, conversion: Conversion
) -> dict[str, str | int]:
    max_seq_len = choose_seq_len(checkpoint, options)
    max_batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
    max_num_tokens = options.max_num_tokens or max(_DEFAULT_NUM_TOKENS, max_batch_size)
    if max_num_tokens < max_batch_size:
        raise SetupError(
            f"--max-num-tokens {max_num_tokens} is below the batch size, {max_batch_size}: "
            "each running sequence takes one token of every step."
        )
    # KV reuse and chunked prompts rest on the fused attention kernels, which lack float32.
    is_fused = conversion.dtype != "float32"
    flags: dict[str, str | int] = {
        "max_batch_size": max_batch_size,
        "max_seq_len": max_seq_len,
        "max_num_tokens": min(max_num_tokens, max_seq_len * max_batch_size),
        "max_beam_width": options.max_beam_width or 1,
        "kv_cache_type": "paged",
        "remove_input_padding": "enable",
        "gpt_attention_plugin": conversion.dtype,
        "gemm_plugin": "disable" if conversion.quantization == "fp8" else conversion.dtype,
        "context_fmha": "enable" if is_fused else "disable",
        "use_paged_context_fmha": "enable" if is_fused else "disable",
    }
    if not is_fused:
        flags["max_input_len"] = min(max_seq_len - 1, max_num_tokens)
    return flags


def _check_gpu(gpu: Gpu, conversion: Conversion) -> None:
    """`trtllm-build` finds these out only after the download and the conversion."""
    capability = gpu.compute_capability
    if conversion.quantization == "fp8" and () < capability < (8, 9):
        raise SetupError(f"fp8 needs an Ada GPU or newer, not {gpu.name}. Use int8 or awq.")
    if conversion.quantization in ("int8", "int4", "awq") and (10,) <= capability < (12,):
        raise SetupError(f"TensorRT-LLM has no integer weights on {gpu.name}. Use fp8.")
    if conversion.dtype == "bfloat16" and () < capability < (8,):
        raise SetupError(f"{gpu.name} has no bfloat16. Use --dtype float16.")


def _find_builder() -> str:
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (builder := shutil.which("trtllm-build", path=folders)):
        raise SetupError("trtllm-build comes with TensorRT-LLM, but it is not on PATH.")
    return str(Path(builder).absolute())


def _run(step: str, command: list[str], scratch: Path) -> None:
    report(step)
    python_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in python_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    status = subprocess.run(command, cwd=scratch, env=environment, stdout=2).returncode
    if status:
        hint = "It was killed, perhaps for lack of memory" if status == -9 else "Its log is above"
        raise SetupError(f"{step} failed with status {status}. {hint}.")
