"""A build's plan in words. It needs a model's configs, and neither a GPU nor TensorRT-LLM."""

from collections.abc import Iterator
from pathlib import Path

from jackstay.backends.build_plan import Plan, choose_seq_len
from jackstay.backends.builds import check_room, fetch_configs, plan_engine
from jackstay.backends.choice import choose_backend, require_tensorrt_llm
from jackstay.backends.openvino.build_plan import choose_precision
from jackstay.backends.trtllm import machine
from jackstay.backends.trtllm.memory import estimate_memory, format_size
from jackstay.backends.trtllm.tokenizer_info import FILE_NAME
from jackstay.config import DEFAULT_BATCH_SIZE, Backend, BuildOptions
from jackstay.errors import SetupError
from jackstay.models.cache import is_built
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report


def describe_build(model: str | Path, options: BuildOptions) -> str:
    checkpoint = fetch_configs(model, options)
    is_installed = machine.tensorrt_llm_version() is not None
    if not (options.backend or is_installed) and machine.visible_gpus():
        report("Backend: cpp, as in NVIDIA's container; TensorRT-LLM is not installed here")
        options = options.model_copy(update={"backend": "cpp"})
    backend = choose_backend(checkpoint, options)
    if backend != "cpu" and is_installed:
        require_tensorrt_llm(backend, checkpoint)
    plan = plan_engine(checkpoint, backend, options)
    source = f"{checkpoint.hub_id} at {checkpoint.revision}" if checkpoint.hub_id else None
    lines = [
        f"Model:   {source or checkpoint.folder} ({checkpoint.architecture})",
        f"Backend: {backend}",
        *_describe_steps(checkpoint, backend, plan),
        *_describe_memory(checkpoint, backend, options),
    ]
    return "\n".join(lines)


def _describe_steps(checkpoint: Checkpoint, backend: Backend, plan: Plan | None) -> Iterator[str]:
    steps = ["download the weights, unless they are cached"] if checkpoint.hub_id else []
    if plan is None:
        yield "Engine:  none; the checkpoint is loaded as it is"
    elif backend != "cpu" and not plan.recipe.tensorrt_llm:
        yield f"Engine:  needs TensorRT-LLM 1.2 or older, as in {machine.CONTAINER}"
    else:
        yield f"Engine:  {plan.recipe.folder}{' (already built)' if is_built(plan.recipe) else ''}"
    if plan:
        steps = [*([] if backend == "cpu" else [f"write {FILE_NAME}"]), *steps, *plan.steps]
    if steps:
        yield "Steps:"
        yield from (f"  {number}. {step}" for number, step in enumerate(steps, 1))


def _describe_memory(
    checkpoint: Checkpoint, backend: Backend, options: BuildOptions
) -> Iterator[str]:
    if backend == "cpu":
        precision = {"int8": ("int8", "auto"), "float32": ("none", "float32")}
        quantization, dtype = precision[choose_precision(options)]
        options = options.model_copy(update={"quantization": quantization, "dtype": dtype})
    if not (estimate := estimate_memory(checkpoint, options)):
        yield "Memory:  no estimate; the model's config does not state its sizes in the usual way"
        return
    max_seq_len = choose_seq_len(checkpoint, options)
    batch_size = options.max_batch_size or DEFAULT_BATCH_SIZE
    sequence = estimate.kv_per_token * max_seq_len
    rows = {
        "weights": estimate.weights,
        "KV cache for one token": estimate.kv_per_token,
        f"KV cache for one sequence of {max_seq_len} tokens": sequence,
        f"KV cache for {batch_size} such sequences": sequence * batch_size,
        "least to serve, before activations": estimate.weights + sequence,
    }
    device = "" if backend == "cpu" else " per GPU"
    yield f"Memory{device}, {'' if estimate.is_reliable else 'roughly '}estimated:"
    yield from (f"  {label:<44}{format_size(size):>11}" for label, size in rows.items())
    if backend != "cpu":
        try:
            check_room(checkpoint, options)
        except SetupError as shortage:
            yield f"It would not fit here. {shortage}"
